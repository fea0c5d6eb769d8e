"""The table of class defaults, compared with the installed `transformers`."""

import pytest
import transformers
from transformers.models.auto import tokenization_auto as auto
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from tokenport.loading import classes

REGISTERED = {
    model_type: name.removesuffix("Fast")
    for model_type, name in auto.TOKENIZER_MAPPING_NAMES.items()
    if name
}


@pytest.mark.parametrize("name", classes.DEFAULTS)
def test_class_defaults_equal_the_table(name):
    tokenizer_class = auto.tokenizer_class_from_name(name)
    tokenizer = tokenizer_class()
    with_prefix, without_prefix = (
        tokenizer_class(add_prefix_space=flag).backend_tokenizer for flag in (True, False)
    )
    assert classes.DEFAULTS[name] == (
        {key.removesuffix("_token"): token for key, token in tokenizer.special_tokens_map.items()},
        tokenizer.padding_side,
        "token_type_ids" in tokenizer.model_input_names,
        with_prefix.to_str() != without_prefix.to_str(),
    )
    # The table has no columns for these, as all its classes agree.
    assert (tokenizer.truncation_side, tokenizer.split_special_tokens) == ("right", False)
    assert tokenizer.model_max_length > 2**31


def test_model_types_have_the_classes_of_the_table():
    in_table = {
        model_type: name for model_type, name in REGISTERED.items() if name in classes.DEFAULTS
    }
    generic = ("TokenizersBackend", "MistralCommonBackend")
    assert in_table == classes.CLASS_OF_TYPE
    assert {
        model_type for model_type, name in REGISTERED.items() if name in generic
    } == classes.CLASSLESS_TYPES
    overriding = auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS & in_table.keys()
    assert overriding == classes.OVERRIDING_TYPES


def test_whisper_language_codes_equal_those_of_transformers():
    assert classes.WHISPER_LANGUAGE_CODES == TO_LANGUAGE_CODE


@pytest.mark.parametrize("model_type", classes.TEXT_CONFIGS)
def test_text_config_defaults_equal_the_table(model_type):
    config, sizes = transformers.AutoConfig.for_model(model_type), classes.TEXT_CONFIGS[model_type]
    assert {key: getattr(config, key) for key in sizes} == sizes
