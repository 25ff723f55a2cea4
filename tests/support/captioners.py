"""Tiny random captioners of the real classes, and each one's pooling written out plainly."""

import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.modeling_outputs import BaseModelOutput

WORDS = ["<pad>", "</s>", "<unk>", "A", "video", "of", *(f"word{n}" for n in range(40))]
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "initializer_range": 0.5}
_IDS = {"vocab_size": len(WORDS) + 1, "pad_token_id": 0, "eos_token_id": 1}
_OPT = _IDS | {"model_type": "opt", "hidden_size": 32, "ffn_dim": 32, "num_hidden_layers": 1}
_OPT |= {"num_attention_heads": 2, "word_embed_proj_dim": 32, "init_std": 0.5, "bos_token_id": 1}
_T5 = _IDS | {"model_type": "t5", "d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1}
_T5 |= {"num_heads": 2, "decoder_start_token_id": 0, "initializer_factor": 5.0}
GREEDY = {"do_sample": False, "max_new_tokens": 30}


def _tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, **names)


def save_captioner(family, folder):
    torch.manual_seed(0)
    if family == "pix2struct":
        sizes = {"hidden_size": 32, "d_ff": 32, "d_kv": 16, "initializer_factor": 5.0}
        config = hf.Pix2StructConfig(
            text_config=sizes | _IDS | {"num_layers": 1, "num_heads": 2},
            vision_config=sizes | _SIZES,
            initializer_range=0.5,
        )
        processor = hf.Pix2StructProcessor(
            hf.Pix2StructImageProcessor(max_patches=16), _tokenizer()
        )
        network = hf.Pix2StructForConditionalGeneration(config)
    else:
        name, instruct = ("Blip2", False) if family == "blip2" else ("InstructBlip", True)
        config = getattr(hf, f"{name}Config")(
            vision_config=_SIZES | {"image_size": 32, "patch_size": 16},
            qformer_config=_SIZES | {"encoder_hidden_size": 32, "vocab_size": len(WORDS)},
            text_config=dict(_T5 if instruct else _OPT),
            num_query_tokens=4,
            image_token_index=len(WORDS),
            initializer_range=0.5,
        )
        pixels = hf.BlipImageProcessor(size={"height": 32, "width": 32})
        tokenizers = [_tokenizer() for _ in range(1 + instruct)]
        processor = getattr(hf, f"{name}Processor")(pixels, *tokenizers, num_query_tokens=4)
        network = getattr(hf, f"{name}ForConditionalGeneration")(config)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@torch.inference_mode()
def plain_caption(folder, frames):
    """Encode each frame alone, take the mean, and decode from it."""
    network = hf.AutoModelForImageTextToText.from_pretrained(folder).eval()
    processor = hf.AutoProcessor.from_pretrained(folder)
    each = [
        processor(images=Image.fromarray(frame), text="A video of", return_tensors="pt")
        for frame in frames
    ]
    if network.config.model_type == "pix2struct":
        states = [network.encoder(x.flattened_patches, x.attention_mask)[0] for x in each]
        tokens = network.generate(
            encoder_outputs=BaseModelOutput(torch.stack(states).mean(0)),
            attention_mask=each[0].attention_mask,
            decoder_input_ids=each[0].decoder_input_ids,
            **GREEDY,
        )
        return processor.decode(tokens[0], skip_special_tokens=True).removeprefix("A video of ")
    given = [{k: v for k, v in x.items() if k.startswith(("pixel", "qformer"))} for x in each]
    queries = torch.stack([network.get_image_features(**x).pooler_output for x in given]).mean(0)
    words = network.get_input_embeddings()(each[0].input_ids[:, queries.shape[1] :])
    tokens = network.language_model.generate(inputs_embeds=torch.cat([queries, words], 1), **GREEDY)
    return processor.decode(tokens[0], skip_special_tokens=True)
