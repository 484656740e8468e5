"""Image features for the Fréchet distance and the diversity measures.

Networks come from timm, which the `features` extra brings, with weights from the Hugging Face hub.
None of them is the 2015 TensorFlow Inception network, so no score on them is an FID.
"""

import functools
from collections.abc import Callable

import numpy as np

from _lossax.checks import check_count, import_extra

from ..errors import UsageError

PIXELS = "pixels"
INCEPTION = "inception_v3.tv_in1k"
RESNET = "resnet18.a1_in1k"


def image_features(images: np.ndarray, name: str, batch_size: int = 50) -> np.ndarray:
    """Returns one row of features for each picture, after rounding it to 8 bits.

    Args:
        images: Shape `(count, height, width, 1 or 3)`: uint8, or floats in [0, 1].
        name: `"pixels"`, or a timm network, whose pooled last layer is used. Pictures are resized,
            cropped and normalized by timm, as it does to evaluate that network.
        batch_size: Pictures in a forward pass; it does not affect the result.
    """
    check_count("batch_size", batch_size)
    images = np.asarray(images)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.size:
        raise ValueError(f"`images` must be (count, height, width, 1 or 3); got {images.shape}.")
    eight_bit = images.dtype == np.uint8
    if not eight_bit and not (images.dtype.kind == "f" and 0 <= images.min() <= images.max() <= 1):
        raise ValueError(
            f"`images` must be uint8, or floats in [0, 1]; got {images.dtype} from "
            f"{images.min()} to {images.max()}. Convert them first."
        )
    network = extractor(name)
    batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
    levels = (batch if eight_bit else np.rint(255.0 * batch) for batch in batches)
    return np.concatenate([network(batch.astype(np.uint8)) for batch in levels])


@functools.cache
def extractor(name: str) -> Callable[[np.ndarray], np.ndarray]:
    """Loads the function from a batch of 8-bit pictures to its features."""
    if name == PIXELS:
        return lambda batch: batch.reshape(len(batch), -1) / np.float32(255)
    timm, torch = import_extra("timm", "features"), import_extra("torch", "features")
    try:
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"Cannot load the network {name!r} ({type(error).__name__}): check the name and run "
            f"`lossax download timm/{name}` where there is a connection, or use --set "
            f"features={PIXELS}."
        ) from None
    from PIL import Image  # timm needs it too.

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device)

    @torch.inference_mode()
    def network(batch: np.ndarray) -> np.ndarray:
        colour = np.broadcast_to(batch, (*batch.shape[:3], 3))
        inputs = torch.stack([transform(Image.fromarray(picture)) for picture in colour])
        return model(inputs.to(device)).cpu().numpy()

    return network
