# A task for lm-eval. A language model wrote the questions: they show that the server scores texts, not how good a model is.
task: questions
dataset_path: json
dataset_kwargs:
  data_files:
    test: tools/evaluation/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
