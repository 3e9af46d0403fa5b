# The demo as a job file. It needs no network:
#     tokenmill run --config deployments/sample.yaml
# Relative paths start at this file's folder.
sources: ../data/sample.jsonl
like: gpt2
vocab_size: 8k
validation: 0.05
out: ../out/sample
