"""What the rest of the router uses: it prepares a model's media, and puts their tokens into a prompt."""

import importlib.util
from collections.abc import Sequence
from typing import Self

from tokenizers import Tokenizer

from pdserve.common.errors import UserError
from pdserve.common.hub.download import FONT_FILE, ModelFiles
from pdserve.common.media import MAX_ITEMS, MediaSpan, Pixels
from pdserve.router.media.decoder import decode
from pdserve.router.media.families import Family, read_family
from pdserve.router.media.layouts import PromptWriter
from pdserve.router.media.limits import MAX_FILE_BYTES
from pdserve.router.media.medium import Kind, MediaError, Medium, hash_medium
from pdserve.router.media.options import Options, apply_detail, apply_options
from pdserve.router.media.recipes import Recipe, VideoRecipe
from pdserve.router.media.store import media_store


class MediaProcessor:
    def __init__(self, family: Family, tokenizer: Tokenizer, defaults: Options | None = None) -> None:
        self._recipes = apply_options(family.recipes, defaults or {})
        self._layouts = family.layouts
        self._tokenizer = tokenizer
        self.kinds = frozenset(family.recipes)
        self.placeholders = {kind: layout.placeholder for kind, layout in family.layouts.items()}
        self.reserved_token_ids = frozenset(self.placeholders.values())
        self.template_aliases = family.template_aliases

    @classmethod
    def load(cls, files: ModelFiles, tokenizer: Tokenizer, defaults: Options | None = None) -> Self | None:
        """Returns None for a model that takes only text. `defaults` is --mm-processor-kwargs. Raises `UserError`."""
        family = read_family(files)
        try:
            return cls(family, tokenizer, defaults) if family else None
        except MediaError as error:
            raise UserError(f"--mm-processor-kwargs: {error}") from error

    def check_options(self, options: Options) -> None:
        """Raises `MediaError` if a request's `mm_processor_kwargs` are wrong."""
        apply_options(self._recipes, options)

    async def prepare(
        self, data: bytes, kind: Kind, detail: str = "auto", options: Options | None = None, *, cache_scope: str = ""
    ) -> Medium:
        """Decodes a file in a child process. Raises `MediaError` or `DecoderError`."""
        return await media_store.add(data, self._choose_recipe(data, kind, detail, options), cache_scope)

    def expand(self, tokens: Sequence[int], media: Sequence[Medium]) -> tuple[list[int], tuple[MediaSpan, ...]]:
        """Replaces each placeholder with its medium's tokens, and returns the prompt's tokens and spans."""
        places = [place for place, token in enumerate(tokens) if token in self.reserved_token_ids]
        if len(places) != len(media):
            raise MediaError(f"the prompt has {len(places)} placeholders for {len(media)} images and videos")
        num_items = sum(medium.plan.num_items for medium in media)
        if num_items > MAX_ITEMS:
            raise MediaError(f"the media come to {num_items} tiles and groups of frames, over the limit of {MAX_ITEMS}")
        prompt = PromptWriter(self._tokenizer)
        num_copied = 0
        for place, medium in zip(places, media, strict=True):
            layout = self._layouts[medium.kind]
            if tokens[place] != layout.placeholder:
                raise MediaError("the prompt's placeholders are not in the order of its images and videos")
            has_neighbours = num_copied < place < len(tokens) - 1
            margin = 1 if has_neighbours and layout.wrapper == (tokens[place - 1], tokens[place + 1]) else 0
            prompt.tokens += tokens[num_copied : place - margin]
            layout.write(prompt, medium.plan, medium.item_hashes())
            num_copied = place + 1 + margin
        prompt.tokens += tokens[num_copied:]
        return prompt.tokens, tuple(prompt.spans)

    def process(
        self,
        tokens: Sequence[int],
        files: Sequence[tuple[Kind, bytes]],
        *,
        detail: str = "auto",
        options: Options | None = None,
    ) -> tuple[list[int], list[tuple[MediaSpan, Pixels]]]:
        """Prepares and expands in the calling thread, with no limit on time or memory. It is for trusted files."""
        media = []
        pixels = []
        for kind, data in files:
            recipe = self._choose_recipe(data, kind, detail, options)
            plan, items = decode(data, recipe, 0)
            while len(items) < plan.num_items:
                items += decode(data, recipe, len(items))[1]
            medium = Medium(data=data, recipe=recipe, hash=hash_medium(data, recipe), plan=plan)
            media.append(medium)
            pixels += [medium.as_pixels(item) for item in items]
        expanded, spans = self.expand(tokens, media)
        return expanded, list(zip(spans, pixels, strict=True))

    def _choose_recipe(self, data: bytes, kind: Kind, detail: str, options: Options | None) -> Recipe:
        if kind not in self.kinds:
            raise MediaError(f"this model takes no {kind}")
        if len(data) > MAX_FILE_BYTES[kind]:
            raise MediaError(f"the file has {len(data)} bytes, over the limit of {MAX_FILE_BYTES[kind]}")
        recipes = apply_options(self._recipes, options) if options else self._recipes
        recipe = apply_detail(recipes[kind], detail)
        if isinstance(recipe, VideoRecipe):
            if importlib.util.find_spec("av") is None:
                raise MediaError("the router cannot decode video without PyAV; install pdserve with its video extra")
            if recipe.draw_on_frames and not recipe.font:
                raise MediaError(
                    f"this model writes the time on each frame with {FONT_FILE}, which is not among its files; add "
                    "that font, or set draw_on_frames to false in mm_processor_kwargs"
                )
        return recipe
