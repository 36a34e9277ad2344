"""numba's compiler pipeline, with less work for LLVM.

By default, numba optimizes every function three times and generates its machine code, and repeats that in
each of its callers. Here a helper only has its variables promoted to registers, and a kernel is optimized
once, with its helpers.
"""

from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    """A function with a wrapper for Python."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)  # type: ignore[no-untyped-call]
        self._exported_names: set[str] = set()

    def _optimize_functions(self, module: Any) -> None:
        codegen: Any = self._codegen
        module.data_layout = codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                self._exported_names.add(function.name)
                # Inlining would compile a kernel a second time in its wrapper.
                if b"alwaysinline" not in b" ".join(function.attributes):
                    function.add_function_attribute("noinline")
        manager = llvm.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
        manager.add_instruction_combine_pass()
        manager.run(module, codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        module: Any = self._final_module
        for function in module.functions:
            if not function.is_declaration and function.name not in self._exported_names:
                function.linkage = "internal"  # Its unused arguments can then be removed.
        manager, builder = self._codegen._module_pass_manager()
        manager.run(module, builder)


class _HelperLibrary(_KernelLibrary):
    """A function that is only linked into others, and never enters the execution engine itself."""

    @property
    def codegen(self) -> Any:
        return self  # numba calls only its `set_env`.

    def set_env(self, *_: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(Compiler):
    """The `pipeline_class` of all our functions."""

    def compile_extra(self, function: Any) -> Any:
        library_type = _HelperLibrary if self.state.flags.no_cpython_wrapper else _KernelLibrary
        self.state.library = library_type(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)  # type: ignore[no-untyped-call]
