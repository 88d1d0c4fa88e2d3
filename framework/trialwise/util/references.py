"""The papers that the methods paragraph cites."""

DAW = "Daw et al. (2011). Neuron 69(6), 1204-1215."
DEZFOULI = "Dezfouli & Balleine (2019). PLOS Computational Biology 15(9), e1007334."
ELTETO = "Éltető, Nemeth, Janacsek & Dayan (2022). PLOS Computational Biology 18(11), e1009866."
PENNY = "Penny et al. (2010). PLOS Computational Biology 6(3), e1000709."
RIGOUX = "Rigoux, Stephan, Friston & Daunizeau (2014). NeuroImage 84, 971-985."
STEPHAN = "Stephan et al. (2009). NeuroImage 46(4), 1004-1017."
