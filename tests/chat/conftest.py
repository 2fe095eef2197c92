"""These tests see one device, as on a laptop, where an answer has the same bits in any batch."""

import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def all_devices():
    devices = jax.devices()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: devices[:1])
        yield devices
