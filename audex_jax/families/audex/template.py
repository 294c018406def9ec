"""The literal strings of Audex's prompts."""

SYSTEM = (
    "system\nYou are a helpful and harmless assistant.\n\nYou are not allowed to use any tools."
)
SPEAK = "user\n<|text to speech|> Generate speech for this transcription."
SOUND = "user\n<|text to audio|> Generate audio for this caption."
ASSISTANT = "assistant\n"
TRANSCRIBE = "Transcribe the input speech."

UNKNOWN = "<unk>"
SPEECH_START, SPEECH_END, SPEECH_CODE = "<speechgen_start>", "<speechgen_end>", "<speechcodec_{}>"
SOUND_START, SOUND_END, SOUND_CODE = "<audiogen_start>", "<audiogen_end>", "<audiocodec_{}>"
HEARD_START, HEARD, HEARD_END = "<so_start>", "<so_embedding>", "<so_end>"


def opening(instruction: str) -> str:
    return f"<|im_start|>{SYSTEM}<|im_end|>\n<|im_start|>{instruction}"


def closing(reply: str = "") -> str:
    return f"<|im_end|>\n<|im_start|>{ASSISTANT}<think></think>{reply}"
