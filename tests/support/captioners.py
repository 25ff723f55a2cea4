"""Tiny random captioners of the real classes, and each one's pooling written out plainly."""

import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.modeling_outputs import BaseModelOutput

WORDS = ["<pad>", "</s>", "<unk>", "A", "video", "of", *(f"word{n}" for n in range(40))]
GREEDY = {"do_sample": False, "max_new_tokens": 30}
_PROMPT = "A video of"

# The weights start large, so that different frames give different captions.
_TOKEN_IDS = {"vocab_size": len(WORDS) + 1, "pad_token_id": 0, "eos_token_id": 1}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
_OPT = {
    "model_type": "opt",
    "hidden_size": 32,
    "ffn_dim": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "word_embed_proj_dim": 32,
    "init_std": 0.5,
    "bos_token_id": 1,
}
_T5 = {
    "model_type": "t5",
    "d_model": 32,
    "d_ff": 32,
    "d_kv": 16,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
    "initializer_factor": 5.0,
}


def save_captioner(family, folder):
    """Save a tiny "blip2", "instructblip" or "pix2struct" in `folder`, and return its name."""
    torch.manual_seed(0)
    make = {"blip2": _blip2, "instructblip": _instructblip, "pix2struct": _pix2struct}[family]
    network, processor = make()
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@torch.inference_mode()
def plain_caption(folder, frames):
    """Encode each frame alone, take the mean, and decode from it."""
    network = hf.AutoModelForImageTextToText.from_pretrained(folder).eval()
    processor = hf.AutoProcessor.from_pretrained(folder)
    inputs_by_frame = [
        processor(images=Image.fromarray(frame), text=_PROMPT, return_tensors="pt")
        for frame in frames
    ]
    if network.config.model_type == "pix2struct":
        [tokens] = _plain_pix2struct_tokens(network, inputs_by_frame)
        return processor.decode(tokens, skip_special_tokens=True).removeprefix(f"{_PROMPT} ")
    [tokens] = _plain_blip_tokens(network, inputs_by_frame)
    return processor.decode(tokens, skip_special_tokens=True)


def _plain_pix2struct_tokens(network, inputs_by_frame):
    states = [
        network.encoder(inputs.flattened_patches, inputs.attention_mask).last_hidden_state
        for inputs in inputs_by_frame
    ]
    first = inputs_by_frame[0]
    return network.generate(
        encoder_outputs=BaseModelOutput(torch.stack(states).mean(0)),
        attention_mask=first.attention_mask,
        decoder_input_ids=first.decoder_input_ids,
        **GREEDY,
    )


def _plain_blip_tokens(network, inputs_by_frame):
    queries_by_frame = []
    for inputs in inputs_by_frame:
        names = [name for name in inputs if name.startswith(("pixel", "qformer"))]
        features = network.get_image_features(**{name: inputs[name] for name in names})
        queries_by_frame.append(features.pooler_output)
    queries = torch.stack(queries_by_frame).mean(0)
    prompt_ids = inputs_by_frame[0].input_ids[:, queries.shape[1] :]  # after the queries' places
    prompt = network.get_input_embeddings()(prompt_ids)
    return network.language_model.generate(inputs_embeds=torch.cat([queries, prompt], 1), **GREEDY)


def _blip2():
    config = _blip_config(hf.Blip2Config, _OPT)
    processor = hf.Blip2Processor(_blip_pixels(), _tokenizer(), num_query_tokens=4)
    return hf.Blip2ForConditionalGeneration(config), processor


def _instructblip():
    config = _blip_config(hf.InstructBlipConfig, _T5)
    processor = hf.InstructBlipProcessor(
        _blip_pixels(), _tokenizer(), _tokenizer(), num_query_tokens=4
    )
    return hf.InstructBlipForConditionalGeneration(config), processor


def _pix2struct():
    sizes = {"hidden_size": 32, "d_ff": 32, "d_kv": 16, "initializer_factor": 5.0}
    config = hf.Pix2StructConfig(
        text_config=sizes | _TOKEN_IDS | {"num_layers": 1, "num_heads": 2},
        vision_config=sizes | _ENCODER,
        initializer_range=0.5,
    )
    processor = hf.Pix2StructProcessor(hf.Pix2StructImageProcessor(max_patches=16), _tokenizer())
    return hf.Pix2StructForConditionalGeneration(config), processor


def _blip_config(config_class, language_model):
    return config_class(
        vision_config=_ENCODER | {"image_size": 32, "patch_size": 16},
        qformer_config=_ENCODER | {"encoder_hidden_size": 32, "vocab_size": len(WORDS)},
        text_config=_TOKEN_IDS | language_model,
        num_query_tokens=4,
        image_token_index=len(WORDS),
        initializer_range=0.5,
    )


def _blip_pixels():
    return hf.BlipImageProcessor(size={"height": 32, "width": 32})


def _tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
