"""Editable installs that rebuild on import.

1. `editable` runs the project's own build in its checkout, and installs the editable wheel with
   `import_hook` added. `script_watch` and the launcher note what that build read and wrote, from
   which `script_build` makes the `last_build` record.
2. On import, `import_hook` compares stamps. If one differs, it starts `rebuild`.
3. `rebuild` runs the recorded `commands` again whose inputs changed. If what the build script read
   has changed too, it goes back to step 1.
"""
