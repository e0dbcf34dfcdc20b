import json
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def config():
    return yaml.safe_load((CHECKOUT / "cluster.yaml").read_text())


def test_it_fits_rays_schema(config):
    schema = json.loads(resources.files("ray.autoscaler").joinpath("ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(config | {"set_up_commands": []}, schema)
    assert config["head_node_type"] in config["available_node_types"]


def test_it_keeps_tokens_on_and_pins_ray(config):
    assert config["auth_mode"] == "token"
    assert any("'ray[default]==" in command for command in config["setup_commands"])


def test_what_it_mounts_exists(config):
    assert [path for path in config["file_mounts"].values() if not (CHECKOUT / path).exists()] == []
