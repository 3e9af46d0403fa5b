"""The step that prunes a tokenizer, and the one that measures what that costs on text that it did not see."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from tokenizers import Tokenizer

from tokenmill.core.collector import no_collections
from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard
from tokenmill.learning.bookkeeping import scaled
from tokenmill.learning.counting.table import WordTable, read_table
from tokenmill.learning.pruning.choosing import prune_vocabulary
from tokenmill.learning.trainer import Cost, LearnedFacts
from tokenmill.tokenizer.base import Base, parse_backend
from tokenmill.tokenizer.saving import ID_MAP_FORMAT, ID_MAP_NAME
from tokenmill.tokenizer.words import reference
from tokenmill.tokenizer.words.tiers import splitting_pipeline
from tokenmill.units import KB

PRUNING_VERSION = 1  # raise it when anything in this package changes a result
PRUNED_NAME = "pruned.json"


def prune_base(base: Base, table_path: Path, size: int, progress: int, context: StepContext) -> LearnedFacts:
    """The step advances by `progress` in all."""
    with context.reading():
        table = read_table(table_path)
    context.advance(rows=len(table.counts))
    with no_collections():
        pruned = prune_vocabulary(base, table, size, scaled(partial(context.advance, 0), progress, size))
    if pruned.unreachable:
        context.warn(
            f"No text can reach {pruned.unreachable:,} of the tokens that were kept to fill the size. "
            f"With --vocab-size {size - pruned.unreachable} or less, all of them go."
        )
    id_map = {"format_version": ID_MAP_FORMAT, "old_size": len(pruned.new_ids), "old_to_new": pruned.new_ids}
    with context.writing():
        (context.folder / PRUNED_NAME).write_bytes(pruned.json.encode())
        (context.folder / ID_MAP_NAME).write_text(json.dumps(id_map) + "\n")
    return {
        "old_size": len(base.token_ids()),
        "vocab_sizes": [size],
        "corpus_cost": {"old_tokens": pruned.old_tokens, "new_tokens": pruned.new_tokens},
    }


# One everyday passage in several languages, and a little code. They were written by a model, for this purpose.

PASSAGES = {
    "English (Latin)": (
        "The train left the station early in the morning. Many people were reading the news on their way to work, and "
        "the children looked out of the window at the river. Tomorrow the weather will be cold, so the government has "
        "asked everyone to stay at home if possible."
    ),
    "German (Latin)": (
        "Der Zug verließ den Bahnhof früh am Morgen. Viele Menschen lasen auf dem Weg zur Arbeit die Nachrichten, und "
        "die Kinder schauten aus dem Fenster auf den Fluss. Morgen wird es kalt, deshalb hat die Regierung alle "
        "gebeten, möglichst zu Hause zu bleiben."
    ),
    "Spanish (Latin)": (
        "El tren salió de la estación temprano por la mañana. Muchas personas leían las noticias de camino al trabajo, "
        "y los niños miraban el río por la ventana. Mañana hará frío, por lo que el gobierno ha pedido a todos que se "
        "queden en casa si es posible."
    ),
    "Russian (Cyrillic)": (
        "Поезд отошёл от станции рано утром. Многие люди читали новости по дороге на работу, а дети смотрели в окно на "
        "реку. Завтра будет холодно, поэтому правительство попросило всех по возможности оставаться дома."
    ),
    "Greek": (
        "Το τρένο έφυγε από τον σταθμό νωρίς το πρωί. Πολλοί άνθρωποι διάβαζαν τις ειδήσεις στον δρόμο για τη δουλειά "
        "και τα παιδιά κοιτούσαν το ποτάμι από το παράθυρο. Αύριο θα κάνει κρύο, γι' αυτό η κυβέρνηση ζήτησε από όλους "
        "να μείνουν στο σπίτι."
    ),
    "Arabic": (
        "غادر القطار المحطة في الصباح الباكر. كان كثير من الناس يقرؤون الأخبار في طريقهم إلى العمل، وكان الأطفال "
        "ينظرون إلى النهر من النافذة. سيكون الطقس باردا غدا، لذلك طلبت الحكومة من الجميع البقاء في المنزل إن أمكن."
    ),
    "Hebrew": (
        "הרכבת יצאה מהתחנה מוקדם בבוקר. אנשים רבים קראו את החדשות בדרכם לעבודה, והילדים הסתכלו על הנהר מהחלון. "
        "מחר יהיה קר, ולכן הממשלה ביקשה מכולם להישאר בבית אם אפשר."
    ),
    "Hindi (Devanagari)": (
        "ट्रेन सुबह जल्दी स्टेशन से निकल गई। बहुत से लोग काम पर जाते समय समाचार पढ़ रहे थे, और बच्चे खिड़की से नदी को "
        "देख रहे थे। कल मौसम ठंडा रहेगा, इसलिए सरकार ने सभी से घर पर रहने को कहा है।"
    ),
    "Thai": (
        "รถไฟออกจากสถานีตั้งแต่เช้า หลายคนอ่านข่าวระหว่างทางไปทำงาน และเด็ก ๆ มองดูแม่น้ำจากหน้าต่าง "
        "พรุ่งนี้อากาศจะหนาว รัฐบาลจึงขอให้ทุกคนอยู่บ้านหากเป็นไปได้"
    ),
    "Chinese (Han)": (
        "火车一大早就离开了车站。许多人在上班的路上看新闻，孩子们望着窗外的河。"
        "明天天气会很冷，所以政府要求大家尽可能留在家里。"
    ),
    "Japanese": (
        "列車は朝早く駅を出発しました。多くの人が仕事に向かう途中でニュースを読み、子どもたちは窓から川を見ていました。"
        "明日は寒くなるため、政府はできるだけ家にいるように呼びかけています。"
    ),
    "Korean (Hangul)": (
        "기차는 아침 일찍 역을 떠났습니다. 많은 사람들이 출근길에 뉴스를 읽고 있었고, 아이들은 창밖으로 강을 "
        "바라보았습니다. 내일은 날씨가 춥기 때문에 정부는 모두에게 가능하면 집에 머물러 달라고 요청했습니다."
    ),
    "Python code": (
        "def load_settings(path: str) -> dict:\n    if not os.path.exists(path):\n        raise ValueError(f'no file "
        "{path}')\n    with open(path, encoding='utf-8') as file:\n        return {key: value for key, value in "
        "json.load(file).items() if value is not None}\n"
    ),
}


_SAMPLE_BYTES = 500 * KB
_MOST_SHARDS = 16
_HELD_OUT_EVERY = 10  # so that a small corpus keeps nine tenths of its documents for the trial
_MOST_BATCHES = 8  # of each shard, however few of its documents are short enough


class HeldOutCost(Cost):
    documents: int
    is_trial: bool


class ScriptCost(Cost):
    name: str


class CostFacts(TypedDict):
    held_out_cost: HeldOutCost | None
    script_costs: list[ScriptCost]


def measure_cost(
    base: Base, pruned: Base, shards: Sequence[Shard], table_path: Path | None, progress: int, context: StepContext
) -> CostFacts:
    """`shards` are the validation split, unless they were counted into the word table at `table_path`.

    Then the pruned tokenizer has seen them, so a trial is measured in its place: the same pruning, on the table without
    the words of the sample. The step advances by `progress` in all.
    """
    old, new, size = parse_backend(base.json), parse_backend(pruned.json), len(pruned.token_ids())
    scripts: list[ScriptCost] = [{"name": name, **_cost(old, new, [passage])} for name, passage in PASSAGES.items()]
    sample = _sample(shards, _HELD_OUT_EVERY if table_path else 1)
    on_progress = scaled(partial(context.advance, 0), progress, size)
    if sample and table_path:
        with no_collections():
            table = _without(read_table(table_path), base, sample)
            new = parse_backend(prune_vocabulary(base, table, size, on_progress).json)
    on_progress(size)
    held_out: HeldOutCost | None = None
    if sample:
        held_out = {"documents": len(sample), "is_trial": bool(table_path), **_cost(old, new, sample)}
    return {"held_out_cost": held_out, "script_costs": scripts}


def _cost(old: Tokenizer, new: Tokenizer, texts: list[str]) -> Cost:
    """Without a count, if the tokenizer lacks both a character of the texts and an unknown token."""
    try:
        return {"old_tokens": len(reference.encode(old, texts)[0]), "new_tokens": len(reference.encode(new, texts)[0])}
    except Exception:  # `tokenizers` raises nothing narrower
        return {"old_tokens": None, "new_tokens": None}


def _sample(shards: Sequence[Shard], every: int) -> list[str]:
    """Whole documents: the rest of one would give away its words."""
    chosen = shards[:: -(-len(shards) // _MOST_SHARDS) or 1]
    sample, room = [], 0
    for shard in chosen:
        room += _SAMPLE_BYTES // len(chosen)
        for document in islice(_documents(shard), every - 1, None, every):
            if (size := document.as_buffer().size) <= room:
                sample.append(document.as_py())
                room -= size
            if room < KB:
                break
    return sample


def _documents(shard: Shard) -> Iterator[Any]:
    for batch in islice(ShardReader(shard), _MOST_BATCHES):
        yield from batch.column("text")


def _without(table: WordTable, base: Base, texts: list[str]) -> WordTable:
    """The words of the texts are put after the others, each with the count -1."""
    words, _ = reference.WordFinder(splitting_pipeline(base))(texts)
    return WordTable(
        np.concatenate([table.data, words.data]),
        np.concatenate([table.offsets, table.offsets[-1] + words.offsets[1:].astype(np.int64)]),
        np.concatenate([table.counts, np.full(words.size, -1)]),
    )
