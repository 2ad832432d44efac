"""Each layout's arithmetic and text, against transformers' processors with the published settings."""

import json
import random

import numpy as np
import pytest
import transformers
from PIL import Image
from seeing import SMOLVLM
from vision_models import VISION_MODELS

from heddle.core.models.hf_config import read_hf_config
from heddle.core.vision import loading, pixels
from heddle.core.vision.families import VISION_FAMILIES
from support import downloaded

pytestmark = pytest.mark.slow

QWEN = dict(temporal_patch_size=2, merge_size=2)
QWEN2_5 = QWEN | dict(min_pixels=3136, max_pixels=12845056, patch_size=14)
QWEN3 = QWEN | dict(size=dict(longest_edge=16777216, shortest_edge=65536), patch_size=16)
GEMMA3 = dict(do_convert_rgb=None, do_pan_and_scan=None, image_seq_length=256, size=dict(height=896, width=896))
GEMMA4 = dict(image_seq_length=280, max_soft_tokens=280, patch_size=16, pooling_kernel_size=3, do_normalize=False)
PIXTRAL = dict(patch_size=14, size=dict(longest_edge=1540))
# A model_type, and the name and the settings of its image processor.
PUBLISHED = [
    ("qwen2_5_vl", "Qwen2VLImageProcessor", QWEN2_5),
    ("qwen2_5_vl", "Qwen2_5_VLImageProcessor", QWEN2_5 | dict(size=dict(min_pixels=3136, max_pixels=12845056))),
    ("qwen3_vl", "Qwen2VLImageProcessorFast", QWEN3),
    ("gemma3", "Gemma3ImageProcessor", GEMMA3),
    ("gemma4", "Gemma4ImageProcessor", GEMMA4),
    ("mistral3", "PixtralImageProcessorFast", PIXTRAL),
]
EDGES = [(1, 1), (1, 2), (3000, 1), (1, 3000), (20000, 7), (200, 1), (42, 70), (1540, 1540), (1541, 1), (5000, 4000)]


def sizes(count):
    """Each side is spread evenly over its orders of magnitude."""
    generator = random.Random(0)
    drawn = [[round(6000 ** generator.random()) for _ in range(2)] for _ in range(count)]
    return [pixels.padded_size(*size) for size in EDGES + drawn]


def blank(channels, height, width):
    return np.broadcast_to(np.uint8(0), (channels, height, width))


@pytest.fixture
def without_pixels(monkeypatch):
    """The processors work out every size as usual, but on arrays that take no memory and no time."""
    backend = transformers.image_processing_backends.PilBackend
    monkeypatch.setattr(backend, "resize", lambda _, image, size, *__, **___: blank(3, size.height, size.width))
    monkeypatch.setattr(transformers.models.gemma4.image_processing_pil_gemma4, "resize", resized)
    monkeypatch.setattr(transformers.Qwen2VLImageProcessorPil, "patchify", no_patches)


def resized(image, size, **_):
    return blank(3, *size)


def no_patches(_, image, patch_size, **__):
    return np.zeros((1, 1)), image.shape[1] // patch_size, image.shape[2] // patch_size


def layout_in(folder):
    hf_config = read_hf_config(folder)
    images = loading.load_processor(folder)
    return VISION_FAMILIES[hf_config.model_type].layout(hf_config, images), images


def processor_around(images, model_type, folder):
    """It has the toy's tokenizer."""
    processor = VISION_MODELS["gemma4_small" if model_type == "gemma4" else model_type](folder).processor
    if model_type == "gemma3":
        return type(processor)(images, processor.tokenizer, image_seq_length=256)
    if model_type == "mistral3":
        return type(processor)(images, processor.tokenizer, patch_size=14, spatial_merge_size=2)
    processor.image_processor = images
    return processor


def processed(images, size):
    picture = blank(3, size[1], size[0])
    return images(picture, do_rescale=False, do_normalize=False, input_data_format="channels_first")


@pytest.mark.usefixtures("without_pixels")
@pytest.mark.parametrize(("model_type", "processor_type", "settings"), PUBLISHED)
def test_a_layout_expands_as_its_processor_does(tmp_path, model_type, processor_type, settings):
    tower = dict(vision_config=dict(image_size=896) if model_type == "gemma3" else {}) if "gemma" in model_type else {}
    transformers.AutoConfig.for_model(model_type, **tower).save_pretrained(tmp_path)
    settings = settings | dict(image_processor_type=processor_type)
    if model_type == "gemma4":
        (tmp_path / "processor_config.json").write_text(json.dumps(dict(image_processor=settings)))
    else:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    layout, images = layout_in(tmp_path)
    processor = processor_around(images, model_type, tmp_path / "toy")
    for size in sizes(100):
        inputs = processed(images, size)
        expansion = layout.expand(*size)
        assert expansion.text == processor.replace_image_token(inputs, 0), size
        assert expansion.rows == expansion.text.count(processor.tokenizer.image_token)
        assert expansion.grid_width == (inputs["image_grid_thw"][0][2] // 2 if "qwen" in model_type else 0)
    assert layout.placeholder == processor.image_token


@pytest.mark.parametrize("settings", [{}, dict(do_image_splitting=False), dict(do_resize=False), dict(size=1000)])
def test_tiles_expand_as_idefics3s_processor_does(tmp_path, settings):
    """Its tiles are shrunk to 64 pixels, with everything else in proportion."""
    folder = downloaded(SMOLVLM)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    processor.image_seq_len = 1
    images = processor.image_processor
    vars(images).update(settings, max_image_size=dict(longest_edge=64), resample=Image.Resampling.NEAREST)
    images.size = dict(longest_edge=settings.get("size", 2048) // 8)
    layout = VISION_FAMILIES["idefics3"].layout(read_hf_config(folder), images)
    for size in sizes(60):
        if images.do_resize or max(size) < 400:
            inputs = images(
                [[blank(3, size[1], size[0])]], return_row_col_info=True, input_data_format="channels_first"
            )
            assert layout.expand(*size).text == processor.replace_image_token(inputs, 0), size
