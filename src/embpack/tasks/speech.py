"""An encoder-decoder that writes down what it hears, such as Whisper."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from embpack.tasks.base import Sampling
from embpack.tasks.calls import Call
from embpack.tasks.encoder_decoder import EncoderDecoder, ExportedSeq2Seq, Seq2Seq
from embpack.tasks.interface import ExportedGraphs
from embpack.tasks.media import MediaInterface, WithMedia, read_sound
from embpack.tasks.runners import Medium, Runner
from embpack.tasks.sampling import OPENERS, generate, until_end
from embpack.tasks.tracing import BATCH_AXES, Axes

_TEXTS_A_SOUND = 8  # the encoder is the slow half, and its positions are many already
_PLANNED_SECONDS = 30
_FRAMES_A_SECOND = {"input_values": 16_000, "input_features": 100}


class Transcription(Seq2Seq, MediaInterface):
    tag = "automatic-speech-recognition"

    def example_source(self) -> dict[str, tuple[Tensor, Axes]]:
        name = self.model.main_input_name
        sound = self.media_inputs(0)[name]
        is_fixed = hasattr(self.model.config, "num_mel_bins")  # Whisper pads to 30 seconds
        return {name: (torch.cat([sound, sound]), BATCH_AXES if is_fixed else ("batch", "frames"))}

    @torch.no_grad()
    def planned_sizes(self) -> dict[str, int]:
        ((name, (sound, axes)),) = self.example_source().items()
        if axes != BATCH_AXES:
            frames = _PLANNED_SECONDS * _FRAMES_A_SECOND[name]
            sound = sound.new_zeros(1, frames, *sound.shape[2:])
        positions = self.model.get_encoder()(sound[:1])[0].shape[1]
        return {"frames": sound.shape[1], "source_tokens": positions, "past_source": positions}

    def trial_source(self, tokens: int) -> dict[str, Tensor]:
        name = self.model.main_input_name
        return {name: self.media_inputs(1)[name]}

    @classmethod
    def runner(cls, graphs: ExportedGraphs) -> Runner:
        return Speech(ExportedSeq2Seq(graphs), graphs.tokenizer, []).runner()


class Speech(WithMedia):
    name = "speech"
    cuts_its_inputs = True
    interfaces = (Transcription,)
    medium = "sound"
    processor_class = "AutoFeatureExtractor"

    @classmethod
    def matches(cls, model: Any) -> bool:
        hears = getattr(model, "main_input_name", None) in ("input_features", "input_values")
        return hears and EncoderDecoder.matches(model)

    @property
    def longest_text(self) -> int:
        return getattr(self.core.config, "max_target_positions", 448)

    def processed(self, medium: Medium) -> Mapping[str, Any]:
        rate = self.processor.sampling_rate
        samples = read_sound(medium, rate).numpy()
        return self.processor(samples, sampling_rate=rate, return_tensors="pt")

    def from_config(self, seed: int) -> dict[str, Tensor] | None:
        config, generator = self.core.config, torch.Generator().manual_seed(seed)
        if self.core.main_input_name == "input_values":
            return {"input_values": read_sound(seed, 4000)[None]}
        if hasattr(config, "num_mel_bins"):
            shape = (config.num_mel_bins, 2 * config.max_source_positions)
        elif hasattr(config, "input_feat_per_channel"):
            shape = (config.max_source_positions, config.input_feat_per_channel)
        else:
            return None
        return {"input_features": 0.5 * torch.randn(1, *shape, generator=generator)}

    def sample(self, sampling: Sampling) -> list[Call]:
        """It goes on from written openers while it hears made-up sounds."""
        length, generator = min(sampling.length, self.longest_text), sampling.generator()
        sounds = list(map(self.media_inputs, self.made_up(sampling, _TEXTS_A_SOUND)))
        openers = (OPENERS[at * len(OPENERS) // len(sounds)] for at in range(len(sounds)))
        openings: list[list[int]] = [
            self.tokenizer.encode(text)[:-1] if self.tokenizer else [] for text in openers
        ]
        heard = {name: torch.cat([sound[name] for sound in sounds]) for name in sounds[0]}
        texts = generate(self.core, heard, openings, length, generator)
        pairs = zip(sounds, texts, strict=True)
        return [self.call(sound | {"decoder_input_ids": ids}) for sound, ids in pairs]

    def media_calls(self, media: list[Medium], sampling: Sampling) -> list[Call]:
        runner = SpeechRunner(self)
        return [self.call(runner.inputs(m, runner.describe(m, sampling.length))) for m in media]

    def runner(self, *, mode: str = "hybrid", max_seq_len: int | None = None) -> Runner:
        return SpeechRunner(self)


class SpeechRunner:
    medium = "sound"

    def __init__(self, task: Speech) -> None:
        self.model, self._task = task.model, task

    @torch.no_grad()
    def describe(self, medium: Medium, max_new_tokens: int) -> list[int]:
        output = self.model.generate(
            **self._task.media_inputs(medium),
            max_new_tokens=min(max_new_tokens, self._task.longest_text // 2),
            do_sample=False,
            return_dict_in_generate=True,  # without it, Whisper drops its language and task tokens
        )
        return until_end(self.model, output["sequences"][0, 1:].tolist())

    def inputs(self, medium: Medium, ids: Sequence[int]) -> dict[str, Tensor]:
        written = [self.model.config.decoder_start_token_id, *ids][: self._task.longest_text]
        decoder_ids = torch.tensor([written], device=self.model.device)
        return self._task.media_inputs(medium) | {"decoder_input_ids": decoder_ids}

    @torch.no_grad()
    def logits_on(self, medium: Medium, ids: Sequence[int]) -> Tensor:
        return self.model(**self.inputs(medium, ids)).logits[0].float().cpu()
