# The comparison of emotion_paper.yaml with torchcrowd's defaults: masks seeded from model weights, and the wide space.
#   torchcrowd run configs/emotion_paper_tuned.yaml --audio manifest.csv --out runs/emotion_tuned
job: emotion_tables
sets: [emobase]
selectors: [coevolution, spea, nsga2]
max_features: 200
