defaults: [_public, _self_]

name: ODIR-5K
parts: # the challenge's release, its copy on Kaggle, or OIA-ODIR
  - {sheet: "odir-5k_training_annotations*v2.xlsx", images: "*training*|images"}
  - {sheet: data.xlsx, images: "*training*|images"}
  - {sheet: "training annotation (english).xlsx", images: images}
  - {sheet: "off-site test annotation (english).xlsx", images: images, split: val}
  - {sheet: "on-site test annotation (english).xlsx", images: images, split: test}
columns: {image: fundus, patient: id, label: diagnostic keywords}
rename: {patient age: age, patient sex: sex}
# The columns N to O describe the patient, so only each eye's keywords are read.
unread: ["n", d, g, c, a, h, m, o]
keywords:
  normal fundus: normal
  lens dust|image offset|optic disk photographically invisible: ""
  low image quality|anterior segment image|no fundus image: ungradable
  suspected glaucoma: "?glaucoma"
  suspected cataract: "?cataract"
  suspected macular epimacular membrane: "?erm"
  susp.*(diabetic|proliferative) retinopathy: "?dr"
  .*(diabetic|proliferative) retinopathy: dr
  .*age-related macular degeneration: amd
  (macular )?epiretinal membrane.*: erm
  .*retinal vein occlusion: rvo
  .*myopi[ac].*: myopia
  glaucoma: glaucoma
  cataract: cataract
  .*: other
