defaults: [_public, _self_]

name: JSIEC
path_pattern: '(?:^|/)(?P<label>\d+\.[^/]+)/[^/]+$'
keywords: # keyed by the class directory's number
  0\.0\..*: normal
  0\.1\..*: tessellated
  0\.2\..*: large_cup
  (0\.3|1\.[01])\..*: dr
  2\.[01]\..*: rvo
  6\..*: amd
  7\..*: erm
  9\..*: myopia
  10\.0\..*: glaucoma
  29\.[01]\..*: ungradable
  .*: other
