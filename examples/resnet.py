"""Fine-tune a pretrained ResNet-18 on a folder of images. Needs `pip install timm`.

    cd examples
    tierfed train XRAYS --ignore COVID --model resnet:pretrained --rounds 5 --local-epochs 1

The weights download from Hugging Face on first use.
"""

import timm
from torch import nn


def pretrained(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=input_shape[0], num_classes=outputs)
    # Early layers find edges and textures, which carry over. Frozen, they are never changed or sent.
    for layer in (net.conv1, net.bn1, net.layer1):
        layer.requires_grad_(False)
    return net
