# The KLR paper's experiment: KLR, logistic regression and an SVM under three kernels, by training size.
#   torchcrowd run configs/klr_paper.yaml --audio manifest.csv --clip_seconds 3 --out runs/klr
#   torchcrowd run configs/klr_paper.yaml --features features.csv --labels labels.csv --out runs/klr
# Recordings are measured with the paper's 48 subband features. Pass `--penalty null` to tune the logistic models.
job: learning_curve
sizes: [10, 20, 30, 40, 50, 60, 70]
repeats: 10
kernels: [linear, polynomial, rbf]
sigma: 2
penalty: 0.00001
multiclass: pairwise
svm_costs: [0.01, 1, 100] # the paper's 0.01 may be C or its inverse
