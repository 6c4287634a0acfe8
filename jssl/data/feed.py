"""DINO's training input: two global and several local crops of each image, and block masks.

Shapes: B samples in a group, V views of each, C channels. Crops are view-major: view v of sample i is row v * B + i.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jssl.data import color, geometry
from jssl.data.crops import CropsConfig
from jssl.data.dataset import Dataset
from jssl.data.masks import MaskConfig, draw_masks
from jssl.data.order import Draw, SampleOrder, generator
from jssl.data.pixels import PixelInfo
from jssl.data.sources.base import without_cached
from jssl.errors import require
from jssl.task import Group

Variant = tuple[int, bool]  # The resolution set, and whether the Gram teacher gets crops.

_THUMBNAIL = 16
_GEOMETRY_DRAWS = geometry.BOX_DRAWS + geometry.ORIENTATION_DRAWS


class MultiCropFeed:
    """Workers decode, crop, resize and flip. The colour steps run on the device, from parameters drawn here."""

    def __init__(
        self,
        dataset: Dataset | None,
        pixels: PixelInfo,
        crops: CropsConfig,
        masks: MaskConfig,
        *,
        patch_size: int,
        group_size: int,
        batch_size: int,
        seed: int,
        gram_from: int | None = None,
    ) -> None:
        for key in ("global_crops_size", "local_crops_size", "gram_teacher_crops_size"):
            for size in getattr(crops, key) or ():
                require(
                    size % patch_size == 0,
                    f"crops.{key} is {size}, which the patch size {patch_size} does not divide. "
                    f"Use a multiple, such as {max(round(size / patch_size), 1) * patch_size}.",
                )
        require(
            crops.color != "rgb" or (pixels.channels == 3 and np.dtype(pixels.dtype).kind == "u"),
            f"crops.color=rgb needs 3 channels of uint8 or uint16, but the data has {pixels.channels} of "
            f"{pixels.dtype}. Use crops.color=bands.",
        )
        self.dataset, self.pixels, self.crops, self.masks = dataset, pixels, crops, masks
        self.patch_size, self.group_size, self.batch_size = patch_size, group_size, batch_size
        self.seed, self.gram_from = seed, gram_from
        self.rgb = crops.color == "rgb" or (crops.color == "auto" and pixels.rgb and pixels.channels == 3)

    def variant(self, step: int) -> Variant:
        ratios = np.cumsum(self.crops.global_local_crop_pairs_ratios)
        draw = generator(self.seed, Draw.RESOLUTION, step).random() * ratios[-1]
        with_gram = bool(self.crops.gram_teacher_crops_size) and self.gram_from is not None and step >= self.gram_from
        return int(np.searchsorted(ratios, draw)), with_gram

    def spec(self, variant: Variant) -> dict[str, jax.ShapeDtypeStruct]:
        resolution, with_gram = variant
        size, local_size, gram_size = self._sizes(resolution)
        n_global, n_local = 2 * self.group_size, self.crops.local_crops_number * self.group_size

        def images(count: int, side: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((count, side, side, self.pixels.channels), np.dtype(self.pixels.dtype))

        spec = {
            "global_crops": images(n_global, size),
            "local_crops": images(n_local, local_size),
            "color": jax.ShapeDtypeStruct((n_global + n_local, color.COLUMNS), np.float32),
            "masks": jax.ShapeDtypeStruct((n_global, (size // self.patch_size) ** 2), np.bool_),
        }
        if with_gram:
            spec["gram_crops"] = images(n_global, gram_size)
        if self.crops.share_color_jitter:
            spec["thumbnails"] = images(self.group_size, _THUMBNAIL)
        return spec

    def group(self, step: int, index: int) -> Group:
        variant = self.variant(step)
        out: Group = {key: np.empty(leaf.shape, leaf.dtype) for key, leaf in self.spec(variant).items()}
        out["unreadable"] = []
        n_views = 2 + self.crops.local_crops_number
        draws_VBD = np.empty((n_views, self.group_size, _GEOMETRY_DRAWS + color.DRAWS))
        enough = self._side_needed(variant[0])
        for i in range(self.group_size):
            position = step * self.batch_size + index * self.group_size + i
            draws_VBD[:, i] = generator(self.seed, Draw.VIEWS, position).random(draws_VBD[:, i].shape)
            image = self._order.read(position, out["unreadable"], enough)
            self._cut_views(image, draws_VBD[:, i, :_GEOMETRY_DRAWS].tolist(), out, i)
        out["color"][...] = color.draw_parameters(self.crops, draws_VBD[..., _GEOMETRY_DRAWS:]).reshape(
            out["color"].shape
        )
        size, _, gram_size = self._sizes(variant[0])
        if gram_size > size and not self.crops.gram_teacher_no_distortions:
            # The reference blurs the larger of the two views and shrinks the result to make the other.
            out["color"][: 2 * self.group_size, color.BLUR_SIGMA] *= size / gram_size
        rng = generator(self.seed, Draw.MASKS, step, index)
        out["masks"] = draw_masks(self.masks, self.group_size, size // self.patch_size, rng)
        return out

    def on_device(self, group: Group) -> Group:
        def distort(crops: jax.Array, parameters: jax.Array) -> jax.Array:
            if not len(crops):
                return self.pixels.normalize(crops)
            whole = group.get("thumbnails")
            if whole is not None:
                whole = jnp.tile(whole, (len(crops) // len(whole), 1, 1, 1))
            return (color.distort_rgb if self.rgb else color.distort_bands)(crops, parameters, self.pixels, whole)

        for_global, for_local = jnp.split(group["color"], [len(group["global_crops"])])
        out = {
            "global_crops": distort(group["global_crops"], for_global),
            "local_crops": distort(group["local_crops"], for_local),
            "masks": group["masks"],
        }
        if (gram := group.get("gram_crops")) is not None:
            if self.crops.gram_teacher_no_distortions:
                out["gram_crops"] = self.pixels.normalize(gram)
            else:
                zoom = gram.shape[1] / group["global_crops"].shape[1]
                out["gram_crops"] = distort(gram, for_global.at[:, color.BLUR_SIGMA].multiply(zoom))
        return out

    def __getstate__(self) -> dict[str, object]:
        return without_cached(self)

    @functools.cached_property
    def _order(self) -> SampleOrder:
        assert self.dataset is not None, "This feed was made for compiling only."
        return SampleOrder(self.dataset, self.seed)

    def _sizes(self, resolution: int) -> tuple[int, int, int]:
        """Global, local and Gram size; the last is 0 if there is none."""
        gram = self.crops.gram_teacher_crops_size
        crops = self.crops
        return crops.global_crops_size[resolution], crops.local_crops_size[resolution], gram[resolution] if gram else 0

    def _side_needed(self, resolution: int) -> int:
        """An image with this short side has enough pixels for its smallest crop, so decoding may shrink to it."""
        size, local_size, gram_size = self._sizes(resolution)
        views = [(max(size, gram_size), self.crops.global_crops_scale[0])]
        if self.crops.local_crops_number:
            views.append((local_size, self.crops.local_crops_scale[0]))
        return math.ceil(max(side * math.sqrt(geometry.MAX_ASPECT / area) for side, area in views))

    def _cut_views(self, image: np.ndarray, draws_VD: list[list[float]], out: Group, sample: int) -> None:
        crops, nodata = self.crops, self.pixels.nodata
        for view, draws in enumerate(draws_VD):
            if view < 2:
                row = view * self.group_size + sample
                targets = [out[key][row] for key in ("global_crops", "gram_crops") if key in out]
            else:
                targets = [out["local_crops"][(view - 2) * self.group_size + sample]]
                if crops.localcrops_subset_of_globalcrops:
                    parent = 2 * (view - 2) // crops.local_crops_number
                    self._cut_window(targets[0], out["global_crops"][parent * self.group_size + sample], draws)
                    continue
            scale = crops.global_crops_scale if view < 2 else crops.local_crops_scale
            top, left, height, width = geometry.crop_box(
                image.shape[0], image.shape[1], scale, draws[: geometry.BOX_DRAWS]
            )
            for target in targets:
                geometry.resize_into(target, image[top : top + height, left : left + width], nodata)
                geometry.orient(target, crops, draws[geometry.BOX_DRAWS :])
        if "thumbnails" in out:
            geometry.resize_into(out["thumbnails"][sample], image, nodata)

    def _cut_window(self, window: np.ndarray, crop: np.ndarray, draws: list[float]) -> None:
        places = (len(crop) - len(window)) // self.patch_size + 1
        top, left = (self.patch_size * int(draw * places) for draw in draws[:2])
        window[...] = crop[top : top + len(window), left : left + len(window)]
