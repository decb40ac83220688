job: demo
seed: 0
device: auto
cluster: null
report_audio: true
voices: 120
