# FineWeb's recipe, from pages to a tokenizer and its dataset. docs/cleaning.md says where it departs from FineWeb.
# It needs `pip install '.[language,quality]'`, and the extra crawl for WARC files.
# Put your crawl in the place of this source, like `sources: crawl/`. The project's sample has no urls, so it gets some.
sources:
  - path: ../data/sample.jsonl
    query: SELECT text, 'https://' || source || '.example.org/' || id AS url FROM source
block_domains: blocked_domains.txt
language: en
quality: fineweb
near_duplicates: true
mask: email,ip
# FineWeb's own test of the language. It needs the extra score, and fastText's model lid.176:
# score: lid.176.bin
# score_label: en
# min_score: 0.65
# To drop what overlaps a benchmark too:
# decontaminate:
#   - {path: openai/gsm8k, hub_config: main, hub_split: test}
validation: 0.02
like: gpt2
vocab_size: 4k
add_eos: true
out: ../out/fineweb
