"""Any transformer of diffusers, shrunk and fed by the names of its arguments. Widths are all 64."""

import inspect
import re

import diffusers
import torch
from diffusers.models import transformers

from tests.models.comparing import randomized

CLASS_NAMES = sorted(
    name
    for name, value in vars(transformers).items()
    if inspect.isclass(value) and issubclass(value, diffusers.ModelMixin)
)
MAX_PARAMETERS = 8_000_000

# The first rule that matches an argument's whole name applies.
RULES = {
    r".*head_dim|d_kv": 32,
    r"(.*_)?(num_.*heads|n_.*heads|dit_heads)": 2,
    r"(num|n)_.*(layers|blocks)|mmdit_layers|(dit_)?depth|approximator_layers": 1,
    r"num_(routed_)?experts": 4,
    r"sample_(size|height|width)": 4,
    r"vocab_size": 128,
    r"(?!.*(freq|time_?step|rope|rotary)).*(_dim|_dim2|channels|hidden_size|intermediate_size)": 64,
    r"dim": 64,
}
AXES = {2: (16, 16), 3: (8, 12, 12), 4: (8, 8, 8, 8)}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def ids(count, axes=3):
    return torch.arange(count * axes).view(count, axes).float() % 5


SEQUENCE, IMAGE, VIDEO = randn(2, 16, 64), randn(2, 64, 4, 4), randn(2, 64, 2, 4, 4)
TEXT, POOLED, MASK = randn(2, 6, 64), randn(2, 64), torch.ones(2, 6, dtype=torch.bool)
TIME, SIZE = torch.tensor([0.3, 0.7]), torch.tensor([[32.0, 32.0]] * 2)
INPUTS = {
    "encoder_hidden_states|text_bth": TEXT,
    "encoder_attention_mask|encoder_hidden_states_mask|encoder_mask": MASK,
    "timesteps?|r_timestep|guidance": TIME,
    "pooled_projections|pooled_embeds|proj_embedding": POOLED,
    "img_ids": ids(16),
    "txt_ids": ids(6),
    "img_shapes": [[(1, 4, 4)]] * 2,
    "original_size|target_size|crop_coords": SIZE,
}

# What the rules cannot guess: a class's arguments, and then its inputs.
FRAMES_FIRST = {"hidden_states": VIDEO.transpose(1, 2)}
ANYFLOW = FRAMES_FIRST | dict.fromkeys(("timestep", "r_timestep"), randn(2, 2))
CHANNELS = {"in_channels": 64, "out_channels": 64}
CROSS = CHANNELS | {"cross_attention_dim": 64}
TABLES = {"image_rotary_emb": (randn(8, 32), randn(8, 32).flip(0))}
FOUR_AXES = {"img_ids": ids(16, 4), "txt_ids": ids(6, 4)}
GRID = {"num_frames": 1, "height": 4, "width": 4, "hidden_states": SEQUENCE}
AUDIO = {"hidden_states": SEQUENCE.transpose(1, 2)}
CHANNELS_LAST = {"hidden_states": VIDEO.movedim(1, -1)}
POSITIONS = {"visual_rope_pos": [torch.arange(2)] * 3}
COGVIDEO = {"sample_frames": 5, "max_text_seq_length": 6, "use_rotary_positional_embeddings": True}
IDEOGRAM = (
    {"mrope_section": (6, 5, 5)},
    {
        "hidden_states": SEQUENCE,
        "encoder_hidden_states": SEQUENCE,
        "position_ids": ids(16).long().expand(2, -1, -1),
        "segment_ids": torch.ones(2, 16, dtype=torch.long),
        "indicator": torch.tensor([[3] * 6 + [2] * 10] * 2),
    },
)
MINIMAX = {
    "hidden_states": randn(2, 16, 256),
    "timestep_indices": torch.zeros(22, dtype=torch.long),
    "token_tags": torch.tensor([1] * 6 + [0] * 16),
    "position_ids": ids(22),
    "text_indices": torch.arange(6),
}
HISTORIES = "latents_clean", "latents_history_2x", "latents_history_4x"
SPECIAL = {
    "AceStep": (
        {"in_channels": 128},
        {"hidden_states": SEQUENCE, "timestep_r": TIME, "context_latents": SEQUENCE},
    ),
    "AnyFlow": ({}, ANYFLOW),
    "BriaFibo": ({"text_encoder_dim": 32}, {"text_encoder_layers": [randn(2, 6, 32)] * 2}),
    "BriaFibo2": (
        {"injection_layer_ids": (0,), "perceiver_num_layers": 1},
        {"encoder_hidden_states": randn(2, 2, 6, 64)},
    ),
    "CogVideoX": (COGVIDEO, FRAMES_FIRST | TABLES),
    "ConsisID": (COGVIDEO, FRAMES_FIRST | TABLES),
    "Cosmos": ({"concat_padding_mask": False}, {}),
    "DiT": ({}, {"class_labels": torch.tensor([1, 2])}),
    "DreamLite": (CROSS, {}),
    "EasyAnimate": (CHANNELS | {"patch_size": 2}, {}),
    "ErnieImage": ({}, {"text_lens": torch.tensor([6, 4])}),
    "Flux2": ({}, FOUR_AXES),
    "Flux3": ({}, FOUR_AXES),
    "GlmImage": (
        {},
        {"prior_token_id": torch.ones(2, 4, dtype=torch.long), "prior_token_drop": TIME > 0.5},
    ),
    "HiDreamImage": (
        {"patch_size": 2, "caption_channels": [64, 64], "llama_layers": [0, 1]}
        | {"axes_dims_rope": AXES[3], "max_resolution": (4, 4)},
        {"hidden_states": IMAGE, "img_ids": None, "encoder_hidden_states_t5": TEXT}
        | {"encoder_hidden_states_llama3": randn(2, 2, 6, 64)},
    ),
    "HunyuanDiT2D": (
        {"in_channels": 64, "patch_size": 2, "text_len": 6, "text_len_t5": 6}
        | {"cross_attention_dim_t5": 64, "use_style_cond_and_image_meta_size": False},
        {"encoder_hidden_states_t5": TEXT, "image_rotary_emb": (randn(4, 32), randn(4, 32) + 1)}
        | {"text_embedding_mask": MASK, "text_embedding_mask_t5": MASK},
    ),
    "HunyuanVideo15": (
        {},
        {"encoder_hidden_states_2": TEXT, "encoder_attention_mask_2": MASK, "image_embeds": TEXT},
    ),
    "HunyuanVideoFramepack": (
        {"has_image_proj": True, "has_clean_x_embedder": True},
        {"image_embeds": TEXT, "indices_latents": torch.arange(2)}
        | dict.fromkeys(HISTORIES, randn(2, 64, 4, 4, 4))
        | {f"indices_{name}": torch.arange(4) for name in HISTORIES},
    ),
    "Ideogram4": IDEOGRAM,
    "Ideogram46": IDEOGRAM,
    "JoyImageEditPlus": (
        {},
        {"hidden_states": randn(2, 4, 64, 1, 2, 2), "shape_list": [[(1, 2, 2)]] * 2},
    ),
    "Kandinsky5": ({}, CHANNELS_LAST | POSITIONS | {"text_rope_pos": torch.arange(6)}),
    "Kandinsky6": ({}, {"hidden_states": randn(2, 2, 4, 4, 129)}),
    "Krea2": (
        {"num_text_layers": 1, "text_num_attention_heads": 2},
        {
            "hidden_states": SEQUENCE,
            "encoder_hidden_states": TEXT[:, :, None],
            "position_ids": ids(22),
        },
    ),
    "LTX2Video": (
        {},
        GRID
        | {"audio_hidden_states": TEXT, "audio_encoder_hidden_states": TEXT, "audio_num_frames": 6},
    ),
    "LTXVideo": ({}, GRID),
    "Latte": (
        CROSS
        | {
            "patch_size": 2,
            "caption_channels": 64,
            "video_length": 2,
            "norm_type": "ada_norm_single",
        },
        {"encoder_attention_mask": None},
    ),
    "LongCatAudioDiT": (
        {},
        {"hidden_states": SEQUENCE, "attention_mask": MASK.repeat(1, 3)[:, :16]},
    ),
    "LuminaNextDiT2D": (
        {"num_kv_heads": 2},
        {
            "image_rotary_emb": torch.polar(torch.ones(4, 4, 16), randn(4, 4, 16)),
            "cross_attention_kwargs": {},
        },
    ),
    "MiniMaxH3": (
        {"rope_freq_dim": 4},
        MINIMAX
        | {
            "video_indices": torch.arange(6, 22),
            "audio_indices": torch.arange(0),
            "audio_hidden_states": TEXT[:, :0],
        },
    ),
    "MiniMaxH3Image": (
        {"rope_freq_dim": 4},
        MINIMAX | {"image_indices": torch.arange(6, 22), "pdd_step_index": 0},
    ),
    "MiniMaxMusic3": ({}, AUDIO | {"encoder_hidden_states": SEQUENCE}),
    "MiniMaxMusic3RVQDepthDecoder": ({}, {"inputs_embeds": TEXT}),
    "OmniGen": (
        {
            "pad_token_id": 0,
            "rope_scaling": dict.fromkeys(("short_factor", "long_factor"), [1.0] * 16),
        },
        {"input_ids": MASK.long(), "input_img_latents": [], "input_image_sizes": {}}
        | {"attention_mask": torch.ones(2, 11, 11), "position_ids": torch.arange(11).expand(2, -1)},
    ),
    "PRX": ({"axes_dim": [16, 16]}, {}),
    "Prior": ({"num_embeddings": 6}, {"hidden_states": POOLED}),
    "QwenImage21": ({}, {"img_mask": torch.tensor([[False] * 6 + [True] * 4] * 2)}),
    "SanaWM": ({}, {"timestep": torch.ones(2, 1, 2)}),
    "SanaWMLTX2Refiner": (
        {},
        {
            "hidden_states": SEQUENCE,
            "timestep": randn(2, 16),
            "video_rotary_emb": (SEQUENCE, SEQUENCE + 1),
        },
    ),
    "StableAudio3DiT": ({}, AUDIO | {"global_hidden_states": POOLED}),
    "StableAudioDiT": (
        {},
        AUDIO
        | {"global_hidden_states": POOLED[:, None], "encoder_attention_mask": None}
        | {"rotary_embedding": (randn(17, 16), randn(17, 16) + 1)},
    ),
    "T5FilmDecoder": (
        {"d_model": 64, "d_ff": 64, "input_dims": 64},
        {
            "encodings_and_masks": [(TEXT, MASK.float())],
            "decoder_input_tokens": SEQUENCE,
            "decoder_noise_time": TIME,
        },
    ),
    "": (CROSS, {}),
    "Temporal": (CROSS, {"encoder_hidden_states": randn(32, 6, 64)}),
    "WanAnimate": (
        {
            "in_channels": 132,
            "inject_face_latents_blocks": 1,
            "motion_encoder_size": 16,
            "motion_encoder_channel_sizes": dict.fromkeys(("4", "8", "16"), 16),
        },
        {
            "hidden_states": randn(2, 132, 3, 4, 4),
            "pose_hidden_states": VIDEO,
            "face_pixel_values": randn(2, 3, 5, 16, 16),
        },
    ),
    "WanVACE": ({"vace_layers": [0]}, {"control_hidden_states": VIDEO}),
    "ZImage": ({}, {"x": list(VIDEO), "t": TIME, "cap_feats": list(TEXT)}),
}


def diffusion_model(name, **given):
    cls, arguments = getattr(transformers, name), {}
    for argument, parameter in inspect.signature(cls.__init__).parameters.items():
        value = parameter.default
        rule = next((rule for rule in RULES if re.fullmatch(rule, argument)), None)
        if type(value) is int and value and rule:
            arguments[argument] = RULES[rule]
        elif re.search("axes_dim|rope_dim", argument) and isinstance(value, (tuple, list)):
            arguments[argument] = AXES[len(value)]
    arguments |= _special(name)[0] | given
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in cls(**arguments).parameters())
    if size > MAX_PARAMETERS:
        raise MemoryError(f"it still has {size} parameters")
    return randomized(cls(**arguments))


def diffusion_inputs(model):
    name, parameters = type(model).__name__, inspect.signature(model.forward).parameters
    inputs = {}
    if "hidden_states" in parameters:
        flat = "img_ids" in parameters or "img_shapes" in parameters
        inputs["hidden_states"] = SEQUENCE if flat else VIDEO if "3D" in name else IMAGE
    for argument in parameters:
        inputs.update((argument, v) for rule, v in INPUTS.items() if re.fullmatch(rule, argument))
    if not getattr(model.config, "guidance_embeds", False):
        inputs.pop("guidance", None)
    return inputs | _special(name)[1]


def _special(name):
    return SPECIAL.get(re.sub(r"Transformer(\dD)?|Model", "", name), ({}, {}))
