# A Gemma-style tokenizer for Punjabi, on a laptop. The three sizes cost about one training, and the report
# compares them; the dataset is tokenized with the largest.
sources: wikimedia/wikipedia
hub_config: 20231101.pa
column: text
like: gemma
vocab_size: 16k,32k,64k
min_characters: 200
deduplicate: true
validation: 0.01
memory: 4GB
out: ../out/punjabi
