"""All cases, by name."""

import os
import platform

from benchmarks import batch_cases, effects_cases, family_cases, inference_cases, likelihood_cases, moment_cases

CASES = likelihood_cases.CASES | moment_cases.CASES | family_cases.CASES | inference_cases.CASES | batch_cases.CASES
CASES |= effects_cases.CASES


def find_case(name):
    return CASES[name]


def describe_machine():
    import jax

    device = jax.devices()[0]
    versions = f"Python {platform.python_version()}, jax {jax.__version__}"
    return device.platform, f"{device.device_kind}, {os.cpu_count()} {platform.machine()} cores, {versions}"
