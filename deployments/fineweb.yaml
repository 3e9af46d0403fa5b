# Web text, cleaned with the language, quality and near-copy steps of FineWeb. It needs tokenmill[language].
# This source is the sample that comes with the project. Put your own extracted pages in its place.
sources: ../data/sample.jsonl
language: en
quality: fineweb
near_duplicates: true
# To drop what overlaps a benchmark too:
# decontaminate:
#   - {path: openai/gsm8k, hub_config: main, hub_split: test}
validation: 0.02
like: gpt2
vocab_size: 4k
add_eos: true
out: ../out/fineweb
