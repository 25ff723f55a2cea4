"""Vision-language models, which write text about images, as the transformers library runs them.

`VisionLanguageModel` loads one, for video captions and for product extraction alike.
`CaptionWriter` makes one caption for all the frames of a video.
"""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL.Image import Image
from transformers.modeling_outputs import BaseModelOutput

from reelvec.errors import ModelError
from reelvec.models._transformers import load_network, load_pretrained, quietly

_Videos = list[list[Image]]  # the frames of each video


class VisionLanguageModel:
    """A network that takes images and text, with the processor that prepares its inputs."""

    def __init__(self, location: str, revision: str | None, device: str) -> None:
        """Load a hub id or a folder: in fp32 on the CPU, and in bf16 on a GPU."""
        config = load_pretrained(transformers.AutoConfig, location, revision)
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ModelError(f"its type, {config.model_type}, cannot chat about images")
        dtype = torch.float32 if device == "cpu" else torch.bfloat16  # T5 overflows in fp16
        network = load_network(transformers.AutoModelForImageTextToText, location, revision, dtype)
        self.processor = load_pretrained(transformers.AutoProcessor, location, revision)
        self.network = network.to(device)

    @property
    def has_chat_template(self) -> bool:
        return bool(getattr(self.processor, "chat_template", None))

    def prepare(self, **inputs: Any) -> Any:
        """Run the processor, and return its tensors on the network's device and in its type."""
        tensors = self.processor(**inputs, return_tensors="pt")
        return tensors.to(self.network.device, self.network.dtype)

    def prepare_chats(
        self, messages: Sequence[Sequence[str | Image]], **template_options: Any
    ) -> Any:
        """Return one batch of inputs, in which each row is a user's message that awaits its reply.

        A message is its texts and images, in order. Rows are padded on the left, so every reply
        starts in the same column.
        """
        prompts = [self._chat_prompt(message, template_options) for message in messages]
        images = [[part for part in message if isinstance(part, Image)] for message in messages]
        tokenizer = self.processor.tokenizer
        tokenizer.padding_side = "left"
        has_start_token = tokenizer.bos_token and prompts[0].startswith(tokenizer.bos_token)
        return self.prepare(
            images=images if any(images) else None,
            text=prompts,
            padding=True,
            add_special_tokens=not has_start_token,
        )

    def decode(self, tokens: torch.Tensor) -> str:
        """Return the text of one row of tokens, without the special ones."""
        text: str = self.processor.tokenizer.decode(tokens, skip_special_tokens=True)
        return text

    def _chat_prompt(self, message: Sequence[str | Image], options: dict[str, Any]) -> Any:
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in message
        ]
        conversation = [{"role": "user", "content": content}]
        return self.processor.apply_chat_template(
            conversation, add_generation_prompt=True, **options
        )


def without_prompt(tokens: torch.Tensor, inputs: Any) -> torch.Tensor:
    """Cut off the columns in which a decoder-only model's output repeats its inputs."""
    prompt_length = inputs["input_ids"].shape[1]
    return tokens[:, prompt_length:]


class CaptionWriter:
    """Writes one caption for each video, greedily.

    BLIP-2, InstructBLIP and Pix2Struct take a single image, so what they make of each frame is
    averaged before their decoder sees it. A chat model is given all the frames in one message.
    """

    def __init__(self, model: VisionLanguageModel, prompt: str, max_new_tokens: int) -> None:
        self._model = model
        self._prompt = prompt
        self._max_new_tokens = max_new_tokens
        family = model.network.config.model_type
        if family in ("blip-2", "instructblip"):
            self._caption_tokens = self._blip_tokens
        elif family == "pix2struct":
            self._caption_tokens = self._pix2struct_tokens
        elif model.has_chat_template:
            self._caption_tokens = self._chat_tokens
        else:
            cause = "it has no chat template, and is not BLIP-2, InstructBLIP or Pix2Struct"
            raise ModelError(cause)

    def write(self, videos: _Videos) -> list[str]:
        """Caption videos that have equally many frames. A caption leaves out the prompt."""
        with quietly(), torch.inference_mode():
            tokens = self._caption_tokens(videos)
        return [self._model.decode(row) for row in tokens]

    def _blip_tokens(self, videos: _Videos) -> torch.Tensor:
        """Average each video's query tokens as they enter the language model."""
        network = self._model.network
        frames_per_video = len(videos[0])
        frames = [frame for video in videos for frame in video]
        self._model.processor.num_query_tokens = network.config.num_query_tokens
        inputs = self._model.prepare(images=frames, text=[self._prompt] * len(frames))
        for name in ("input_ids", "attention_mask"):  # the language model gets a row for each video
            inputs[name] = inputs[name][::frames_per_video]

        def average_frames(_module: object, _inputs: object, queries: torch.Tensor) -> Any:
            return queries.unflatten(0, (-1, frames_per_video)).mean(dim=1)

        with network.language_projection.register_forward_hook(average_frames):
            tokens = self._generate(**inputs)
        if network.language_model.config.is_encoder_decoder:
            return tokens
        return without_prompt(tokens, inputs)

    def _pix2struct_tokens(self, videos: _Videos) -> torch.Tensor:
        """Average the encoder's states over each video's frames, patch by patch."""
        states = []
        masks = []
        for video in videos:
            mean_state, inputs = self._pix2struct_mean_state(video)
            states.append(mean_state)
            masks.append(inputs["attention_mask"])
        arguments = {
            "encoder_outputs": BaseModelOutput(torch.cat(states)),
            "attention_mask": torch.cat(masks),
        }
        caption_start = 1  # after the decoder's start token
        prompt_ids = inputs.get("decoder_input_ids")  # None if the model reads its prompt as pixels
        if prompt_ids is not None:
            arguments["decoder_input_ids"] = prompt_ids.expand(len(videos), -1)
            caption_start += prompt_ids.shape[1]
        return self._generate(**arguments)[:, caption_start:]

    def _pix2struct_mean_state(self, video: list[Image]) -> tuple[torch.Tensor, Any]:
        """Return the mean of the frames' encoder states, and the last frame's inputs.

        Frames are encoded one at a time, since a frame's 2,048 patches are a batch's worth.
        """
        network = self._model.network
        size = video[0].size
        total = None
        for frame in video:
            if frame.size != size:  # or its patches would not line up
                frame = frame.resize(size)
            inputs = self._model.prepare(images=frame, text=self._prompt)
            outputs = network.encoder(inputs["flattened_patches"], inputs["attention_mask"])
            state = outputs[0].float()
            total = state if total is None else total + state
        assert total is not None
        return (total / len(video)).to(network.dtype), inputs

    def _chat_tokens(self, videos: _Videos) -> torch.Tensor:
        image_processor = self._model.processor.image_processor
        if getattr(image_processor, "do_image_splitting", False):  # 17 tiles for each frame
            image_processor.do_image_splitting = False
        inputs = self._model.prepare_chats([[*video, self._prompt] for video in videos])
        return without_prompt(self._generate(**inputs), inputs)

    def _generate(self, **inputs: Any) -> torch.Tensor:
        tokens: torch.Tensor = self._model.network.generate(
            **inputs, do_sample=False, num_beams=1, max_new_tokens=self._max_new_tokens
        )
        return tokens
