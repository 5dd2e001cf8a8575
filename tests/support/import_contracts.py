"""A kind of contract for `.importlinter`."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """Only a folder and its sub-folders import its underscore modules."""

    def check(self, graph, verbose):
        reaches = [
            f"{importer} -> {module}"
            for module in sorted(graph.modules)
            if module.rpartition(".")[2].startswith("_")
            for importer in sorted(graph.find_modules_that_directly_import(module))
            if not f"{importer}.".startswith(module.rpartition(".")[0] + ".")
        ]
        return ContractCheck(kept=not reaches, metadata={"reaches": reaches})

    def render_broken_contract(self, check):
        for reach in check.metadata["reaches"]:
            output.print_error(reach, bold=False)
