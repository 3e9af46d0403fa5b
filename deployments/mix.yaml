# A mix of three sources, each a part of the sample corpus, with a fourth held out. It needs no network:
#     tokenmill run --config deployments/mix.yaml
# Relative paths start at this file's folder. docs/mixing.md explains the settings.
sources:
  - {path: ../data/sample.jsonl, name: english, where: "source = 'en' and id % 20 > 0", share: 0.6}
  - {path: ../data/sample.jsonl, name: german, where: "source = 'de'", share: 0.1}
  - {path: ../data/sample.jsonl, name: others, where: "source not in ('en', 'de')", share: 0.3}
  - {path: ../data/sample.jsonl, name: held_out, where: "source = 'en' and id % 20 = 0", split: validation}
like: gpt2
vocab_size: 4k
add_eos: true
out: ../out/mix
