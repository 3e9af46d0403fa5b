# Tokenize a folder that keeps growing, with a fixed tokenizer. Each run works on the new files alone:
#     tokenmill serve deployments/nightly.yaml --cron '0 2 * * *'
sources: ../data/corpora/incoming
tokenizer: ../out/sample/tokenizer
add_eos: true
out: ../out/nightly
