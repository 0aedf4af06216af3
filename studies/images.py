# %% [markdown]
# # Images from many sites
#
# Sixteen sites scanned handwritten digits, and each has its own mix of inks. We want a code for the shape that holds
# nothing of the ink, knowing only which site an image came from. No digit's value is used in fitting.
#
# The handwriting is real, and comes with scikit-learn: the test set of Alpaydin and Kaynak's Optical Recognition of
# Handwritten Digits, UCI, 1998. The inks are simulated. We save the images as users keep them, in a folder for each
# site.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

import pyrocrl as crl
from pyrocrl.io.files import read

STEPS = 3000

train, test = crl.datasets.make_coloured_digits(copies=4, random_state=0).split(1200)
for index, (image, site) in enumerate(zip(train.X, train.env, strict=True)):
    Path("scans", str(site)).mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(Path("scans", str(site), f"{index}.png"))

# %% [markdown]
# ## Fit, and read the verdict
#
# [`MultiDomain`](../domains.md) finds the factors whose law is the same at every site, and puts them first. Images need
# their sizes given: here 20 factors, of which 16 are stable.

# %%
scans = read("scans")
model = crl.MultiDomain(20, stable_dim=16, max_steps=STEPS, random_state=0).fit(scans.X, scans.env)
print(model.diagnose(scans.X, scans.env))

# %% [markdown]
# The verdict is poor, as it often is for images. The best that domains can give is the level "blocks", at which the
# stable factors are told from the others, but not from each other. This fit falls short of that: its block is the
# nearest to stable that there is, and the sites can still be told apart in it.
#
# ## When the verdict is poor
#
# Find out how far the assumption is from true, and whether that matters for your purpose.
# With images, first see whether the decoder gives them back.

# %%
crl.plots.reconstructions(model, test.X[::4])
plt.show()

# %% [markdown]
# Then see whether the sites line up. In the stable factors, the first two here, their medians do. Their spreads
# differ a little, since pale ink scales the whole digit, and thousands of images are enough to show that.

# %%
factors = model.set_output(transform="pandas").transform(scans.X)
crl.plots.domain_ranges(factors[["z0", "z1", "z18", "z19"]], scans.env, stable_dim=2)
plt.show()

# %% [markdown]
# ## Check what the block holds
#
# On digits that the fit never saw, the block should tell the digit and not the ink.

# %%
pca = PCA(16, random_state=0).fit(train.X.reshape(len(train.X), -1))
coders = {
    "stable block": lambda images: np.asarray(model.transform(images))[:, :16],
    "PCA": lambda images: pca.transform(images.reshape(len(images), -1)),
}
for name, code in coders.items():
    scaler = StandardScaler()
    seen, unseen = scaler.fit_transform(code(train.X)), scaler.transform(code(test.X))
    accuracy = LogisticRegression(max_iter=1000).fit(seen, train.digit).score(unseen, test.digit)
    trees = ExtraTreesRegressor(20, min_samples_leaf=5, random_state=0)
    linear, curved = (each.fit(seen, train.Z).score(unseen, test.Z) for each in (RidgeCV(), trees))
    print(f"{name}: digit accuracy {accuracy:.2f}; R² of the ink {linear:.2f}, or by trees {curved:.2f}")

# %% [markdown]
# | The report says | Do this |
# |---|---|
# | The decoder misses too much of the images | Raise `latent_dim`, or `max_steps` if `fit` warned of it |
# | Too few directions are the same in all domains | Lower `stable_dim`, or check the block for your purpose, as here |
# | The domains do not vary enough | Raise `stable_dim`, or add sites that differ in other ways |
# | A neural decoder can bend the factors | That comes [without labels](../curved.md), and no option removes it |
#
# ## Conclusion
#
# The block keeps the digit as well as PCA does, and no linear read-out finds the ink in it. Trees still find some, as
# the verdict warned. So the block serves a linear model downstream, and is not free of the site.
