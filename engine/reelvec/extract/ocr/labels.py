"""Recognise the labels on an image: the schema's names, and other words that head a value."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from reelvec.extract.matching import unit_in_name
from reelvec.extract.notation import HAN
from reelvec.extract.schema import Schema, is_symbol
from reelvec.io.tables import plain_name

Span = tuple[int, int]
_MAX_LABEL_CHARS = 60
_NEUTRAL = re.compile("^(?:产品|商品|额定|标称|公称|product|item|rated|nominal)(?=..)")
_HEADING = re.compile(
    "(?:名称|型号|规格|品牌|材质|材料|颜色|尺寸|[净毛自总承载克]重|重量|产地|用途|范围|方式|形式|类型"
    "|等级|标准|认证|工艺|包装|[货编批牌]号|日期|保质期"
    "|[质保][保修]期?|厂家|制造商|供应商|单位|备注|参数"
    "|[电气水油耐]压|电[流阻容源]|[功频效]率|[转流风]速|[流容数含风排]量|压力|[扬行量]程|噪[音声]|寿命"
    "|[长宽高厚深温湿密硬精纯强速角]度"
    "|[内外直口孔通管]径|[扭力]矩|[极相芯层系因]数|介质|接口|面积|体积"
    r"|\b(?:name|model|type|brand|material|colou?r|size|dimensions?|weight|origin|range|class|grade"
    "|rating|standard|certification|warranty|date|(?<=[a-z] )no"
    "|number|voltage|current|power|frequency|speed"
    "|pressure|temperature|length|width|height|depth|thickness|diameter|capacity|flow|rate|torque"
    "|finish|mounting|package|packing|quantity|unit|notes?|remarks?|factor|efficiency|noise))$"
)
_OWN_GROUP = re.compile(r"输[入出]|额定|.{0,2}(参数|规格)|(in|out)put|rat(ed|ing)|spec\w*", re.I)
_COLON = re.compile(r"(?<!\d)[:：](?!//)|[:：](?![\d/])")
_GAP = re.compile(rf"[\s,，;；|]+|(?<=[\dA-Za-z%℃)）])(?=[{HAN}])")
_BEFORE_VALUE = re.compile(rf"\s+|(?<=[{HAN})）])(?=[-+±≤≥<>φΦ\dA-Za-z])|(?<=[a-z]{{3}})(?=\d)")


class Labels:
    def __init__(self, schema: Schema) -> None:
        self._exact: dict[str, str] = {}
        for item in schema:
            self._exact.setdefault(_key(item.name), item.name)
        for item in schema:
            self._exact |= {_key(a): item.name for a in item.aliases if _key(a) not in self._exact}
        self._exact.pop("", None)
        # "额定电压" may be printed as "电压", unless the schema has another such name.
        shortened: dict[str, set[str]] = {}
        for key, name in self._exact.items():
            shortened.setdefault(_NEUTRAL.sub("", key), set()).add(name)
        self._short = {key: names.pop() for key, names in shortened.items() if len(names) == 1}

    def name_of(self, text: str) -> str | None:
        """Return the property that a whole text names. It may add a unit, or a translation."""
        if len(text) > _MAX_LABEL_CHARS + 20 or not (key := _key(text)):
            return None
        parts = re.fullmatch(rf"([{HAN}]{{2,}})([a-z]{{5,}})", key)
        for part in (key, *(parts.groups() if parts else ())):
            if name := self._exact.get(part) or self._short.get(_NEUTRAL.sub("", part)):
                return name
        if len(key) >= 9 and key.isascii():  # long enough that one wrong letter is OCR's
            near = process.extract(
                key, list(self._exact), scorer=Levenshtein.distance, score_cutoff=1
            )
            if len(near) == 1 and key[-1] == near[0][0][-1] and key.isalpha():
                return self._exact[near[0][0]]
        return None

    def names_in(self, text: str) -> list[str | None]:
        """Return the property of each part of a label such as "净重/毛重", or nothing."""
        parts = unit_in_name(text)[0].split("/")
        names = [self.name_of(part) for part in parts]
        are_labels = all(
            name or is_heading(part.strip()) for name, part in zip(names, parts, strict=True)
        )
        return names if len(parts) > 1 and are_labels else []

    def is_exact(self, text: str) -> bool:
        return _key(text) in self._exact

    def spans(self, text: str) -> list[Span]:
        """Find the labels in a line such as "电压:220V 频率:50Hz". Values lie between them."""
        if self.name_of(text) or self.names_in(text):
            return [(0, len(text))]
        if not _COLON.search(text):
            return list(self._without_colons(text))
        spans = []
        for (start, end), (stop, _) in pairwise([*self._with_colons(text), (len(text), 0)]):
            spans += [(start, end), *self._in_group(text, (start, end), stop)]
        return spans

    def in_full(self, group: str, label: str) -> str:
        """After "输出:", 电压 is 输出电压 or the product's own. After "电池:" it is neither."""
        whole = f"{group} {label}"
        return label if _OWN_GROUP.fullmatch(group) and not self.name_of(whole) else whole

    def _in_group(self, text: str, group: Span, stop: int) -> list[Span]:
        """Find the labels that follow a group's, as in "输出:电压 12V 电流 2A"."""
        title, rest = text[slice(*group)], text[group[1] : stop].lstrip()
        inner = [] if self.name_of(title) else list(self._without_colons(rest, title))
        start = stop - len(rest)
        return [(start + a, start + b) for a, b in inner] if inner and not inner[0][0] else []

    def _with_colons(self, text: str) -> Iterator[Span]:
        after = 0
        for colon in _COLON.finditer(text):
            end = len(text[: colon.start()].rstrip())
            gaps = [gap.end() for gap in _GAP.finditer(text, after + 1, end)]
            starts = [after, *gaps] if not after else gaps
            named = [start for start in starts if self.name_of(text[start:end])]
            # In "Max Power:" the label is not "Power"; in "5kW Power:" it is.
            named = [s for s in named if after or not s or re.search(r"\d\S*\s*$", text[:s])]
            if choice := named[:1] or (starts[-1:] if after else starts[:1]):
                yield choice[0], colon.end()
            after = colon.end()

    def _without_colons(self, text: str, group: str = "") -> Iterator[Span]:
        after = -1
        ends = [gap.start() for gap in _BEFORE_VALUE.finditer(text)]
        for start in (0, *(gap.end() for gap in _GAP.finditer(text))):
            if (start <= after + 1 and start) or not _may_start_label(text, start):
                continue
            for end in reversed([end for end in ends if start < end <= start + _MAX_LABEL_CHARS]):
                label, rest = text[start:end], text[end:].split()
                is_named = self.name_of(label) or any(self.names_in(label))
                is_named = is_named or bool(group and self.name_of(f"{group} {label}"))
                is_label = is_named or ((after >= 0 or group) and is_heading(label))
                # "Power Factor 0.8" and "Power your home" do not give the power.
                is_spaced = not label.isascii() and text[end].isspace()
                if is_label and rest and (is_spaced or re.search(r"\d|^[A-Z]{2}", rest[0])):
                    yield start, end
                    after = end
                    break


def is_heading(text: str) -> bool:
    """Say whether a text reads as some property's name, in the schema or not."""
    short, unit = unit_in_name(text)
    if not short or re.search(r"\d", short) or len(short) > _MAX_LABEL_CHARS:
        return False
    return bool(unit or _HEADING.search(short.lower().rstrip(".")))


def _may_start_label(text: str, start: int) -> bool:
    before = text[:start].split()[-1:] if start else []
    return not before or not before[0].isalpha() or not before[0].isascii()


@lru_cache(1 << 14)
def _key(text: str) -> str:
    name = unit_in_name(text.rstrip(" :："))[0]
    return name if is_symbol(name) else plain_name(name)
