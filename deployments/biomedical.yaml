# A GPT-2 tokenizer for biomedical text, from a Hub data set that has several columns beside the one we want.
# It is stored as Parquet, so only the selected column is downloaded.
sources: qiaojin/PubMedQA
hub_config: pqa_artificial
column: context.contexts[]
like: gpt2
vocab_size: 32k
deduplicate: true
validation: 0.005
add_eos: true
out: ../out/biomedical
