"""Packs a library, with the kernel that Bazel has built for it, as a wheel."""

def _wheel_impl(ctx):
    needed = ctx.attr.library[DefaultInfo].default_runfiles.files.to_list()
    files = ctx.files.srcs + [file for file in needed if not file.owner.workspace_name]
    folder = ctx.actions.declare_directory(ctx.label.name)
    ctx.actions.run(
        executable = ctx.executable._builder,
        arguments = [folder.path] + ["%s=%s" % (file.short_path, file.path) for file in files],
        inputs = files,
        outputs = [folder],
        mnemonic = "Wheel",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([folder]))]

wheel = rule(
    implementation = _wheel_impl,
    attrs = {
        "srcs": attr.label_list(allow_files = True),
        "library": attr.label(mandatory = True),
        "_builder": attr.label(default = "//release:build_wheel", executable = True, cfg = "exec"),
    },
)
