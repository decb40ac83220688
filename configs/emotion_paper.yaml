# The emotion paper's tables 2 and 4, with its search settings and every search inside the outer folds.
#   torchcrowd run configs/emotion_paper.yaml --audio manifest.csv --out runs/emotion
# For films, add --sets "[emobase,qlzm,lbp,lbp_top]"; for ready-made visual features, --features faces.csv.
job: emotion_tables
sets: [emobase]
selectors: [coevolution, spea]
optimizers: [coevolution, spea, nsga2, vega, selfcomoga]
population: 50
generations: 50
# The paper's formula, 1 / (3 x population) for both rates, would all but stop crossover. To take it literally, pass
# --crossover 0.00667, and the chromosome's length / 150 as --mutation.
crossover: 1.0
mutation: 0.333
archive_size: 50
adaptation_interval: 5
island_penalty: 0.1
island_floor: 0.1
seeding: random
tie_margin: 0
max_features: 4096 # no cap
network_space: paper
max_networks: 2500 # all 50 generations
max_neurons: 50
max_iterations: 200
weight_decays: [0]
