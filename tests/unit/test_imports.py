"""The layers are import-linter's to hold. This uses its reader of imports."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Otherwise whether an import works depends on which of them was imported first."""
    packages = ("quantum", "quantum_plugins", "quantum_vif_drivers", "quantum_agents")
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=True, cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert "quantum.core.macs" in imports["quantum.core.ports"]
    assert len([*TopologicalSorter(imports).static_order()]) == len(imports)
