# The grey-parrot study: evolve 20 formulas on one part of the calls, and score trees on the other.
#   torchcrowd run configs/parrot_paper.yaml --audio calls.csv --out runs/parrot
# The paper's own five formulas are in parrot_formulas.json, for `features --formulas`.
job: evolve
count: 20
holdout: 0.5
train_share: 0.1 # each tree learns from a tenth of the held-out calls
repeats: 50
robust: false # as in the paper, formulas may depend on level, meet only clean calls, and are not pruned
# The paper gives no search settings. These allow formulas as costly as its own.
population: 50
generations: 30
max_cost: 250
work_budget: 5000
