"""The worker's request loop, which runs until kronrl closes the channel."""

import ctypes
import json
import random
import struct
import sys
from typing import Any

import numpy as np

from .channel import Channel, EnvContractError
from .sync_envs import SyncEnvList
from .vector_envs import AtariAdapter, EnvPoolAdapter

ENV_FACTORIES: dict[str, Any] = {
    "gym": SyncEnvList.from_request,
    "envpool": EnvPoolAdapter.from_request,
    "ale": AtariAdapter,
}


def serve_requests(channel: Channel, request: dict[str, Any]) -> None:
    """Sends the spaces and initial observations, then handles step, reset and render requests."""
    # Many environments sample from the global generators instead of their own.
    random.seed(request["seeds"][0])
    np.random.seed(request["seeds"][0] >> 32)
    envs = ENV_FACTORIES[request["source"]](request)
    disable_mujoco_profiler()
    channel.send(b"J", json.dumps(envs.spaces.to_dict(envs.buffer.has_action_masks)).encode())
    channel.send(b"O", *envs.buffer.serialize_and_clear())

    env_count = len(request["seeds"])
    while True:
        tag, payload = channel.receive()
        if tag == b"S":
            envs.step(np.frombuffer(payload, np.float32).reshape(env_count, -1))
        elif tag == b"R":
            envs.reset()
        elif tag == b"D":
            channel.send(b"F", *encode_frame(envs.render()))
            continue
        else:
            envs.close()
            return
        channel.send(b"O", *envs.buffer.serialize_and_clear())


def disable_mujoco_profiler() -> None:
    """Disables MuJoCo's timer callback, which takes a seventh of HalfCheetah's step time.

    Python's `set_mjcb_time(None)` only restores the default timer, so this clears the C variable.
    """
    callbacks = sys.modules.get("mujoco._callbacks")
    if callbacks and callbacks.get_mjcb_time() is None:
        ctypes.c_void_p.in_dll(ctypes.CDLL(callbacks.__file__), "mjcb_time").value = None


def encode_frame(frame: Any) -> tuple[bytes, bytes]:
    """Encodes a rendered frame as its 32-bit width and its row-major RGB bytes."""
    pixels = np.asarray(frame)
    if pixels.ndim != 3 or pixels.shape[2] < 3 or not pixels.size:
        raise EnvContractError(
            'does not return an RGB array from render() with render_mode="rgb_array"'
        )
    return struct.pack("<I", pixels.shape[1]), pixels[..., :3].astype(np.uint8).tobytes()
