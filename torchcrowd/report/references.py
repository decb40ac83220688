"""The works that a methods paragraph may cite, by the words that cite them."""

REFERENCES = {
    "Blank and Deb, 2020": (
        "Blank, J. and Deb, K. (2020). pymoo: multi-objective optimization in Python. IEEE "
        "Access, 8, 89497-89509."
    ),
    "Boersma, 1993": (
        "Boersma, P. (1993). Accurate short-term analysis of the fundamental frequency and the "
        "harmonics-to-noise ratio of a sampled sound. Proceedings of the Institute of Phonetic "
        "Sciences, 17, 97-110."
    ),
    "Breiman, 2001": "Breiman, L. (2001). Random forests. Machine Learning, 45(1), 5-32.",
    "Davis and Mermelstein, 1980": (
        "Davis, S. and Mermelstein, P. (1980). Comparison of parametric representations for "
        "monosyllabic word recognition in continuously spoken sentences. IEEE Transactions on "
        "Acoustics, Speech, and Signal Processing, 28(4), 357-366."
    ),
    "Dawid and Skene, 1979": (
        "Dawid, A. P. and Skene, A. M. (1979). Maximum likelihood estimation of observer "
        "error-rates using the EM algorithm. Journal of the Royal Statistical Society, Series C, "
        "28(1), 20-28."
    ),
    "Deb et al., 2002": (
        "Deb, K., Pratap, A., Agarwal, S. and Meyarivan, T. (2002). A fast and elitist "
        "multiobjective genetic algorithm: NSGA-II. IEEE Transactions on Evolutionary "
        "Computation, 6(2), 182-197."
    ),
    "Echeverri Valencia and Gil González, 2014": (
        "Echeverri Valencia, T. and Gil González, J. (2014). Comparación de técnicas de "
        "clasificación de múltiples anotadores para la valoración automática de la calidad de "
        "voz. Universidad Tecnológica de Pereira."
    ),
    "Eyben et al., 2010": (
        "Eyben, F., Wöllmer, M. and Schuller, B. (2010). openSMILE: the Munich versatile and fast "
        "open-source audio feature extractor. Proceedings of ACM Multimedia, 1459-1462."
    ),
    "Fleiss, 1971": "Fleiss, J. L. (1971). Measuring nominal scale agreement among many raters. "
    "Psychological Bulletin, 76(5), 378-382.",
    "Gardner et al., 2018": (
        "Gardner, J. R., Pleiss, G., Bindel, D., Weinberger, K. Q. and Wilson, A. G. (2018). "
        "GPyTorch: blackbox matrix-matrix Gaussian process inference with GPU acceleration. "
        "Advances in Neural Information Processing Systems."
    ),
    "Groot et al., 2011": (
        "Groot, P., Birlutiu, A. and Heskes, T. (2011). Learning from multiple annotators with "
        "Gaussian processes. Proceedings of the 21st International Conference on Artificial "
        "Neural Networks, 159-164."
    ),
    "Hayes and Krippendorff, 2007": (
        "Hayes, A. F. and Krippendorff, K. (2007). Answering the call for a standard reliability "
        "measure for coding data. Communication Methods and Measures, 1(1), 77-89."
    ),
    "Hovy et al., 2013": (
        "Hovy, D., Berg-Kirkpatrick, T., Vaswani, A. and Hovy, E. (2013). Learning whom to trust "
        "with MACE. Proceedings of NAACL-HLT, 1120-1130."
    ),
    "Ivanov et al., 2015": (
        "Ivanov, I. A., Sopov, E. A. and Panfilov, I. A. (2015). Multi-objective approach for "
        "designing ensemble of neural network classifiers with feature selection for emotion "
        "recognition problem. Vestnik SibGAU, 16(4), 819-827."
    ),
    "Müller, 2007": (
        "Müller, M. (2007). Dynamic time warping. In Information Retrieval for Music and Motion, "
        "69-84. Springer."
    ),
    "Muscariello et al., 2009": (
        "Muscariello, A., Gravier, G. and Bimbot, F. (2009). Audio keyword extraction by "
        "unsupervised word discovery. Proceedings of Interspeech."
    ),
    "Park and Glass, 2005": (
        "Park, A. and Glass, J. R. (2005). Towards unsupervised pattern discovery in speech. IEEE "
        "Workshop on Automatic Speech Recognition and Understanding, 53-58."
    ),
    "Radford et al., 2023": (
        "Radford, A., Kim, J. W., Xu, T., Brockman, G., McLeavey, C. and Sutskever, I. (2023). "
        "Robust speech recognition via large-scale weak supervision. Proceedings of the 40th "
        "International Conference on Machine Learning, 28492-28518."
    ),
    "Raykar et al., 2010": (
        "Raykar, V. C., Yu, S., Zhao, L. H., Hermosillo Valadez, G., Florin, C., Bogoni, L. and "
        "Moy, L. (2010). Learning from crowds. Journal of Machine Learning Research, 11, "
        "1297-1322."
    ),
    "Schaffer, 1985": (
        "Schaffer, J. D. (1985). Multiple objective optimization with vector evaluated genetic "
        "algorithms. Proceedings of the 1st International Conference on Genetic Algorithms, "
        "93-100."
    ),
    "Shrout and Fleiss, 1979": (
        "Shrout, P. E. and Fleiss, J. L. (1979). Intraclass correlations: uses in assessing rater "
        "reliability. Psychological Bulletin, 86(2), 420-428."
    ),
    "Whitehill et al., 2009": (
        "Whitehill, J., Ruvolo, P., Wu, T., Bergsma, J. and Movellan, J. (2009). Whose vote "
        "should count more: optimal integration of labels from labelers of unknown expertise. "
        "Advances in Neural Information Processing Systems, 22."
    ),
    "Yao et al., 2018": (
        "Yao, Y., Vehtari, A., Simpson, D. and Gelman, A. (2018). Using stacking to average "
        "Bayesian predictive distributions. Bayesian Analysis, 13(3), 917-1007."
    ),
    "Zitzler and Thiele, 1999": (
        "Zitzler, E. and Thiele, L. (1999). Multiobjective evolutionary algorithms: a comparative "
        "case study and the strength Pareto approach. IEEE Transactions on Evolutionary "
        "Computation, 257-271."
    ),
}


def references_of(text: str) -> list[str]:
    return [reference for citation, reference in REFERENCES.items() if citation in text]
