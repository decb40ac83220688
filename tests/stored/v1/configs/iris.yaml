job: iris
seed: 0
device: auto
cluster: null
report_audio: true
accuracies:
- - 0.8
  - 0.6
  - 0.4
- - 0.9
  - 0.8
  - muddled
- - 0.6
  - 0.4
  - muddled
variances:
- - 0.1
  - 0.2
  - 0.5
- - 0.9
  - 1.1
  - 6.5
- - 0.8
  - 6.2
  - 6.5
repeats: 10
folds: 10
thesis_models: false
