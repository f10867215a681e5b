"""Filming an episode."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

from mex_torch import storage
from mex_torch.errors import MexError

_MAX_FRAMES = 1_000
_MIN_SIDE, _MAX_SIDE = 240, 480
_DEFAULT_FPS = 20
_MIN_MILLISECONDS = 20  # browsers slow down anything shorter

_NO_RENDERING = 'A GIF needs an env that takes render_mode="rgb_array", and whose render() returns an image.'


class GifRecorder:
    """Films the first `_MAX_FRAMES` frames of an evaluation's first episode."""

    def __init__(self, env: gymnasium.Env) -> None:
        # Otherwise pygame looks for a screen and speakers, and complains where there are none.
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(driver, "dummy")
        self._env = env
        self._frames: list[Image.Image] = []

    def watch(self, episode: int) -> None:
        if episode == 0 and len(self._frames) < _MAX_FRAMES:
            self._frames.append(_as_frame(self._render()))

    def save(self, path: Path) -> None:
        milliseconds = max(_MIN_MILLISECONDS, 1000 / (self._env.metadata.get("render_fps") or _DEFAULT_FPS))
        first, *rest = self._frames
        with storage.replacing(path) as file:
            first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)

    def _render(self) -> np.ndarray:
        try:
            pixels = np.asarray(self._env.render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise MexError(f"Cannot draw the env: {error}") from error
        except NotImplementedError as error:
            raise MexError(_NO_RENDERING) from error
        except Exception as error:
            if type(error).__module__.partition(".")[0] != "mujoco":
                raise
            raise MexError(
                "MuJoCo has no screen to draw on. Set MUJOCO_GL=egl, or MUJOCO_GL=osmesa."
            ) from error
        if pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
            raise MexError(_NO_RENDERING)
        return pixels


def _as_frame(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype.kind == "f" and pixels.max() <= 1:
        pixels = 255 * pixels
    image = Image.fromarray(pixels[..., :3].astype(np.uint8))
    if (factor := _MIN_SIDE // max(image.size)) > 1:
        image = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)
