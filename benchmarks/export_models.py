"""Exports architectures that the compiler was not developed on, with random weights.

    python benchmarks/export_models.py DIR [NAME_PART...] [--opset-11]

Needs torch, torchvision, timm, transformers and onnxscript. A name ends in its exporter and opset.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn


class Export(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...] = (1, 3, 224, 224)


def create_timm_export(name: str, size: int = 224, **settings: Any) -> Export:
    return Export(lambda: timm.create_model(name, **settings), (1, 3, size, size))


def _create_unet_stage(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU(),
        nn.Conv2d(out_channels, out_channels, 3, padding=1), nn.GroupNorm(4, out_channels), nn.SiLU(),
    )  # fmt: skip


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_create_unet_stage(3, 16), _create_unet_stage(16, 32), _create_unet_stage(32, 64)])
        self.upsample = nn.ModuleList(
            [nn.ConvTranspose2d(64, 64, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)]
        )
        self.up = nn.ModuleList([_create_unet_stage(96, 32), _create_unet_stage(48, 16)])
        self.head = nn.Conv2d(16, 5, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for stage in self.down[1:]:
            skips.append(stage(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for upsample, stage in zip(self.upsample, self.up):
            x = stage(torch.cat([upsample(x), skips.pop()], 1))
        return self.head(x).softmax(1)


def create_super_resolution() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, 9, padding=4, padding_mode="reflect"), nn.PReLU(32),
        nn.Conv2d(32, 32, 3, padding=1), nn.InstanceNorm2d(32, affine=True), nn.LeakyReLU(0.2),
        nn.Conv2d(32, 27, 3, padding=1), nn.PixelShuffle(3), nn.Tanh(),
    )  # fmt: skip


class Encoder(nn.Module):
    """A Hugging Face encoder with one tensor in and one out."""

    def __init__(self, model: nn.Module, keyword: str) -> None:
        super().__init__()
        self.model, self.keyword = model, keyword

    def forward(self, x: Tensor) -> Any:
        return self.model(**{self.keyword: x}).last_hidden_state


def create_bert() -> nn.Module:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=99, hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    )
    return Encoder(BertModel(config), "inputs_embeds")


def create_whisper() -> nn.Module:
    from transformers import WhisperConfig, WhisperModel

    config = WhisperConfig(encoder_layers=2, decoder_layers=1, vocab_size=50300, max_source_positions=150)
    return Encoder(WhisperModel(config).encoder, "input_features")


EXPORTS = {
    "attn_levit_128s.ts17": create_timm_export("levit_128s"),
    "attn_pvt_v2_b0.ts17": create_timm_export("pvt_v2_b0"),
    "attn_xcit_nano.ts17": create_timm_export("xcit_nano_12_p16_224"),
    "attn_efficientformerv2_s0.ts17": create_timm_export("efficientformerv2_s0"),
    "attn_edgenext_xx_small.ts17": create_timm_export("edgenext_xx_small", 256),
    "attn_tiny_vit_5m.ts17": create_timm_export("tiny_vit_5m_224"),
    "attn_mobilevitv2_050.ts17": create_timm_export("mobilevitv2_050", 256),
    "attn_efficientvit_b0.ts17": create_timm_export("efficientvit_b0"),
    "attn_pit_ti.ts17": create_timm_export("pit_ti_224"),
    "attn_eva02_tiny.dyn18": create_timm_export("eva02_tiny_patch14_224", depth=4),
    "attn_maxvit_pico.ts17": create_timm_export("maxvit_rmlp_pico_rw_256", 256),
    "attn_cait_xxs_4.ts17": create_timm_export("cait_xxs24_224", depth=4),
    "attn_convit_tiny_4.ts17": create_timm_export("convit_tiny", depth=4, local_up_to_layer=3),
    "attn_twins_svt_8.ts17": create_timm_export("twins_svt_small", depths=[2, 2, 2, 2]),
    "attn_visformer_tiny.ts17": create_timm_export("visformer_tiny"),
    "attn_coat_lite_tiny.ts17": create_timm_export("coat_lite_tiny"),
    "attn_efficientformer_l1.ts17": create_timm_export("efficientformer_l1"),
    "attn_efficientvit_m0.ts17": create_timm_export("efficientvit_m0"),
    "attn_fastvit_sa12.ts17": create_timm_export("fastvit_sa12", 256),
    "attn_mobilenetv4_hybrid.ts17": create_timm_export("mobilenetv4_hybrid_medium"),
    "attn_shvit_s1.ts17": create_timm_export("shvit_s1"),
    "attn_swiftformer_xs.ts17": create_timm_export("swiftformer_xs"),
    "regnety_002.ts13": create_timm_export("regnety_002"),
    "densenet121.ts11": create_timm_export("densenet121"),
    "inception_v3.ts13": create_timm_export("inception_v3", 299),
    "unet.ts17": Export(UNet, (1, 3, 128, 128)),
    "attn_whisper_encoder.ts17": Export(create_whisper, (1, 80, 300)),
    "super_resolution.dyn18": Export(create_super_resolution, (1, 3, 64, 64)),
    "ghostnetv2_100.dyn18": create_timm_export("ghostnetv2_100"),
    "attn_bert_tiny.dyn20": Export(create_bert, (1, 64, 128)),
    "poolformer_s12.dyn18": create_timm_export("poolformer_s12"),
}


@torch.no_grad()
def randomize_parameters(model: nn.Module, example: Tensor) -> None:
    """Randomize the constant-valued parameters of `model`, and set its BatchNorm statistics from random input.

    A new model has zeros and ones that would hide an incorrect fold.
    """
    for name, parameter in model.named_parameters():
        if parameter.min() == parameter.max():
            is_scale = "weight" in name or "gamma" in name or "scale" in name or "temperature" in name
            if is_scale and parameter.squeeze().ndim <= 1:
                parameter.uniform_(0.5, 1.0)
            else:
                parameter.normal_(0, 0.1)
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(torch.randn(4, *example.shape[1:]))
    for norm in norms:
        norm.eval().running_var += 0.1


def export_model(name: str, path: Path, *, opset_11: bool = False) -> None:
    torch.manual_seed(0)
    timm.layers.set_fused_attn(not opset_11)
    model, example = EXPORTS[name].build().eval(), torch.randn(EXPORTS[name].shape)
    randomize_parameters(model, example)
    partial_path = path.with_suffix(".part")
    torch.onnx.export(
        model,
        (example,),
        str(partial_path),
        input_names=["input"],
        output_names=["output"],
        opset_version=11 if opset_11 else int(name[-2:]),
        dynamo=".dyn" in name and not opset_11,
        external_data=False,
        verbose=False,
    )
    partial_path.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("substrings", nargs="*", default=[""], help="export only the names that contain one of these")
    parser.add_argument("--opset-11", action="store_true", help="export at opset 11, as hb_mapper requires")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in EXPORTS:
        path = arguments.directory / f"{name}.onnx"
        if any(substring in name for substring in arguments.substrings) and not path.exists():
            export_model(name, path, opset_11=arguments.opset_11)
            print(path, flush=True)


if __name__ == "__main__":
    main()
