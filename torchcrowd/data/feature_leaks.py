from torchcrowd.data.feature_table import copies_of as copies_of
