"""Says which stage is slow, what to change and what that will gain, from a snapshot alone."""

from raydata_stats.diagnosis.advice import Advice
from raydata_stats.diagnosis.result import Diagnosis, diagnose

__all__ = ["Advice", "Diagnosis", "diagnose"]
