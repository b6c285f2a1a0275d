"""Installs a package with entry points for the length of a test."""


def install_plugin(folder, monkeypatch, *, name, source, entry_points):
    """Writes the module `name`. `entry_points` maps a group to the names that it gains and their attributes."""
    (folder / f"{name}.py").write_text(source)
    metadata = folder / f"{name}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = []
    for group, attributes in entry_points.items():
        lines.append(f"[{group}]")
        lines += [f"{key} = {name}:{attribute}" for key, attribute in attributes.items()]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(folder)
