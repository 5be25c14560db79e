"""Maps each source folder to its package. The rest of the packaging is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

# `plugins` and `agents` are other projects' import names, so each folder holds one package of ours.
ROOTS = {
    "quantum": "quantum",
    "quantum_plugins": "plugins/quantum_plugins",
    "quantum_vif_drivers": "vif_drivers/quantum_vif_drivers",
    "quantum_agents": "agents/quantum_agents",
    "quantum_etc": "etc",
}

packages = list(ROOTS)
for root, folder in ROOTS.items():
    inner = find_namespace_packages(folder, exclude=["*__pycache__"])
    packages += [f"{root}.{name}" for name in inner]

setup(package_dir=ROOTS, packages=packages)
