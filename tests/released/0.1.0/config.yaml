port: 0
backend: sim
served_model_name: from-the-file
max-model-len: 200
max_num_seqs: 8
enable-prefix-caching: false
enable-auto-tool-choice: true
tool-call-parser: hermes
trust-remote-code: true
speculative-config:
  method: ngram
  num_speculative_tokens: 3
  prompt_lookup_max: 4
