from torchcrowd.data.annotations.reading import read_alignments as read_alignments
