"""What Triton asks of a GPU's driver before it compiles."""


class StubDriver:
    """Triton keeps its compiled kernels by device, so the architecture serves as the device."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)
