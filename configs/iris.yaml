# The voice thesis's six experiments with simulated raters on Iris, beside its published figures. It needs no data:
#   torchcrowd run configs/iris.yaml --out runs/iris
job: iris
accuracies: [[0.8, 0.6, 0.4], [0.9, 0.8, muddled], [0.6, 0.4, muddled]]
variances: [[0.1, 0.2, 0.5], [0.9, 1.1, 6.5], [0.8, 6.2, 6.5]]
repeats: 10
folds: loo
thesis_models: true # unshrunk confusion matrices and a ridge of 0.01; a GP with no bias or residual
