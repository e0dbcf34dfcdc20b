"""Installs `actors/` as `raydata_stats.actors`, also from a clone in which the link to it is a plain file."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["raydata_stats*"], exclude=["raydata_stats.actors*"]),
        *(f"raydata_stats.{name}" for name in find_packages(include=["actors", "actors.*"])),
    ],
    package_dir={"raydata_stats": "raydata_stats", "raydata_stats.actors": "actors"},
)
