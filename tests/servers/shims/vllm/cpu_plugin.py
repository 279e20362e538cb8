"""Names the platform. vLLM loads this before its platforms can be imported."""


def register() -> str:
    return "cpu_platform.Platform"
