"""Plot the radial distribution functions that npt.lammps wrote."""

import numpy as np
from matplotlib.figure import Figure

table = np.loadtxt("rdf.txt", skiprows=4)
figure = Figure(figsize=(5.5, 3.9), layout="constrained")
axes = figure.subplots()
for column, name in ((2, "O–O"), (4, "O–H"), (6, "H–H")):
    axes.plot(table[:, 1], table[:, column], label=name)
axes.set(xlabel="r (Å)", ylabel="g(r)", ylim=(0, 3.6), title="Liquid water, 300 K")
axes.legend()
figure.savefig("rdf.png", dpi=130)
