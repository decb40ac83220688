# The voice thesis's comparison of EM, the GP and the control, by leave-one-out, on any rated voice folder:
#   torchcrowd run configs/voice_thesis.yaml --audio clips/ --labels grades.csv --out runs/thesis
# The grades must be 0 to 3. Add `--traits "[G,R,B,A,S]"` for a sheet that holds all five.
job: train
scale: ordinal
folds: loo
sets: [mfcc]
frame: 0.04
hop: 0.02
pooling: mean
sweep:
  task:
    - {merge: null}
    - {merge: {0: [0, 1], 1: [2, 3]}}
  mfcc_count: [3, 6, 12] # 12, 21 and 39 features
  method:
    - {model: softmax, rater_model: dawid_skene, penalty: 0.01}
    - {model: gp, bias: false, residual: false, multitask: false}
    - {model: majority, penalty: 0.01}
