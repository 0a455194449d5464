"""Small image classifiers of torchvision and timm. `model_path` exports each with seeded weights.

Every third name in alphabetical order is held out: no kernel or cost estimate may be chosen by its times.
"""

NAMES = (
    *("convnext_atto", "dla46x_c", "edgenext_xx_small", "efficientnet_b0", "efficientnet_lite0", "efficientvit_b0"),
    *("ese_vovnet19b_slim_dw", "fasternet_t0", "fbnetc_100", "fbnetv3_b", "ghostnet_100", "ghostnetv2_100"),
    *("googlenet", "hardcorenas_a", "hrnet_w18_small", "lcnet_100", "mixnet_s", "mnasnet1_0"),
    *("mobilenet_v3_large", "mobilenet_v3_small", "mobilenetv1_100", "mobilenetv2_050", "mobilenetv4_conv_small"),
    *("mobileone_s1", "mobilevit_xxs", "regnet_x_400mf", "regnet_y_400mf", "regnety_002", "repghostnet_100"),
    *("repvit_m0_9", "resnet10t", "rexnet_100", "semnasnet_075", "shufflenet_v2_x0_5", "shufflenet_v2_x1_0"),
    *("shufflenet_v2_x1_5", "spnasnet_100", "squeezenet1_1", "tinynet_d"),
)
HELD_OUT = NAMES[2::3]
FITTED = tuple(name for name in NAMES if name not in HELD_OUT)
